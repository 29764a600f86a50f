; Asks Linux whether an Arm processor has an extension. launcher.ll calls this.

declare i64 @getauxval(i64)

define internal i1 @has(%Extension %extension) {
  %type = extractvalue %Extension %extension, 1
  %bit = extractvalue %Extension %extension, 4
  %type.wide = zext i32 %type to i64
  %word.wide = call i64 @getauxval(i64 %type.wide)
  %word = trunc i64 %word.wide to i32
  %shifted = lshr i32 %word, %bit
  %set = trunc i32 %shifted to i1
  ret i1 %set
}
