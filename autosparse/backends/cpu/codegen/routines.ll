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

; How many lanes hold true.
define i64 @count_true(<16 x i1> %lanes) {
  %bits = bitcast <16 x i1> %lanes to i16
  %wide = zext i16 %bits to i64
  %count = call i64 @llvm.ctpop.i64(i64 %wide)
  ret i64 %count
}
