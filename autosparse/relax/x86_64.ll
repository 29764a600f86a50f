; Asks an x86 processor whether it has an extension. launcher.ll calls this.

define internal [4 x i32] @cpuid(i32 %leaf, i32 %subleaf) {
  %words = call { i32, i32, i32, i32 } asm "cpuid", "={ax},={bx},={cx},={dx},{ax},{cx}"(i32 %leaf, i32 %subleaf)
  %slot = alloca [4 x i32]
  store { i32, i32, i32, i32 } %words, ptr %slot
  %array = load [4 x i32], ptr %slot
  ret [4 x i32] %array
}

; XCR0, which says what registers the system saves. It can be read only if cpuid reports OSXSAVE.
define internal i32 @saved_state() {
entry:
  %words = call [4 x i32] @cpuid(i32 1, i32 0)
  %ecx = extractvalue [4 x i32] %words, 2
  %shifted = lshr i32 %ecx, 27
  %readable = trunc i32 %shifted to i1
  br i1 %readable, label %read, label %none
read:
  %state = call i32 asm sideeffect "xgetbv", "={ax},{cx},~{dx}"(i32 0)
  ret i32 %state
none:
  ret i32 0
}

define internal i1 @has(%Extension %extension) {
  %leaf = extractvalue %Extension %extension, 1
  %subleaf = extractvalue %Extension %extension, 2
  %register = extractvalue %Extension %extension, 3
  %bit = extractvalue %Extension %extension, 4
  %state = extractvalue %Extension %extension, 5
  ; A leaf above the highest of its range answers with another leaf's words.
  %range = and i32 %leaf, u0x80000000
  %limits = call [4 x i32] @cpuid(i32 %range, i32 0)
  %highest = extractvalue [4 x i32] %limits, 0
  %exists = icmp ule i32 %leaf, %highest
  %words = call [4 x i32] @cpuid(i32 %leaf, i32 %subleaf)
  %slot = alloca [4 x i32]
  store [4 x i32] %words, ptr %slot
  %word.at = getelementptr i32, ptr %slot, i32 %register
  %word = load i32, ptr %word.at
  %shifted = lshr i32 %word, %bit
  %set = trunc i32 %shifted to i1
  %reported = and i1 %exists, %set
  %all.saved = call i32 @saved_state()
  %saved = and i32 %all.saved, %state
  %enabled = icmp eq i32 %saved, %state
  %usable = and i1 %reported, %enabled
  ret i1 %usable
}
