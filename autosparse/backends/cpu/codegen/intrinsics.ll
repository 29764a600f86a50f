; What TVM's IR cannot say. Every kernel imports this file, and LLVM inlines what it uses.

; No instruction at all, but LLVM does not unroll a loop that holds it. That is the schedule's job.
define i32 @keep_rolled() {
  call void asm sideeffect "", ""() nounwind willreturn memory(inaccessiblemem: readwrite)
  ret i32 0
}

; How many lanes hold true before the first that does not.
define i32 @leading_true(<16 x i1> %lanes) {
  %bits = bitcast <16 x i1> %lanes to i16
  %wide = zext i16 %bits to i32
  %others = xor i32 %wide, -1
  %count = call i32 @llvm.cttz.i32(i32 %others, i1 true)
  ret i32 %count
}

; Load several indices as one word. Were it not volatile, LLVM would go back to a load for each.
define i64 @index_word(ptr %at) {
  %word = load volatile i64, ptr %at, align 2
  ret i64 %word
}

; Store 16 bytes past the caches, which the processor allows only at an aligned address.
define i32 @stream(ptr %at, <4 x i32> %value) {
  %address = ptrtoint ptr %at to i64
  %offset = and i64 %address, 15
  %aligned = icmp eq i64 %offset, 0
  br i1 %aligned, label %past, label %through
past:
  store <4 x i32> %value, ptr %at, align 16, !nontemporal !0
  call void asm sideeffect "", ""()                  ; keeps LLVM from merging the two stores
  ret i32 0
through:
  store <4 x i32> %value, ptr %at, align 4
  ret i32 0
}

; The same for 64 bytes, by one store if they are a whole cache line.
define i32 @stream_line(ptr %at, <16 x i32> %value) {
  %address = ptrtoint ptr %at to i64
  %offset = and i64 %address, 63
  %aligned = icmp eq i64 %offset, 0
  br i1 %aligned, label %whole, label %quarters
whole:
  store <16 x i32> %value, ptr %at, align 64, !nontemporal !0
  ret i32 0
quarters:
  %first = call <4 x i32> @llvm.vector.extract.v4i32.v16i32(<16 x i32> %value, i64 0)
  %second = call <4 x i32> @llvm.vector.extract.v4i32.v16i32(<16 x i32> %value, i64 4)
  %third = call <4 x i32> @llvm.vector.extract.v4i32.v16i32(<16 x i32> %value, i64 8)
  %fourth = call <4 x i32> @llvm.vector.extract.v4i32.v16i32(<16 x i32> %value, i64 12)
  %second.at = getelementptr i8, ptr %at, i64 16
  %third.at = getelementptr i8, ptr %at, i64 32
  %fourth.at = getelementptr i8, ptr %at, i64 48
  call i32 @stream(ptr %at, <4 x i32> %first)
  call i32 @stream(ptr %second.at, <4 x i32> %second)
  call i32 @stream(ptr %third.at, <4 x i32> %third)
  call i32 @stream(ptr %fourth.at, <4 x i32> %fourth)
  ret i32 0
}

!0 = !{ i32 1 }
