; What the routines need beyond intrinsics.ll, after which this file is imported.

; The number of zeros below a word's lowest set bit, which is 64 if it has none.
define i64 @lowest_bit(i64 %word) {
  %count = call i64 @llvm.cttz.i64(i64 %word, i1 false)
  ret i64 %count
}

; A bit for each of 64 bytes, which is the byte's highest. The bytes are then cleared.
define i64 @take_flags(ptr %at) {
  %bytes = load <64 x i8>, ptr %at, align 1
  store <64 x i8> zeroinitializer, ptr %at, align 1
  %set = icmp slt <64 x i8> %bytes, zeroinitializer
  %bits = bitcast <64 x i1> %set to i64
  ret i64 %bits
}

define <64 x i1> @bits_as_lanes(i64 %bits) {
  %lanes = bitcast i64 %bits to <64 x i1>
  ret <64 x i1> %lanes
}

; Add to a counter that threads share, and return what it was.
define i64 @fetch_and_add(ptr %counter, i64 %amount) {
  %before = atomicrmw add ptr %counter, i64 %amount acq_rel
  ret i64 %before
}

declare i32 @sched_yield()

; Wait until a counter has reached a number. After a while give way, since the thread at work may lack a core.
define i32 @wait_for(ptr %counter, i64 %wanted) {
entry:
  br label %look
look:
  %looks = phi i64 [ 0, %entry ], [ %looks.next, %wait ], [ %looks.next, %yield ]
  %seen = load atomic i64, ptr %counter acquire, align 8
  %reached = icmp sge i64 %seen, %wanted
  br i1 %reached, label %done, label %wait
wait:
  %looks.next = add i64 %looks, 1
  %patient = icmp ult i64 %looks, 20000
  br i1 %patient, label %look, label %yield
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret i32 0
}
