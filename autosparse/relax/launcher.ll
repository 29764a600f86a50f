; How a Relax library calls its kernels. launcher.py joins this to runtime/pool.ll, and defines:
;   @extensions  the %Extension rows that the kernels need, and then a row without a name
;   @has         whether this processor has an extension
;
; The first call checks the processor. It also looks for a pool in tvm_ffi's table of global functions,
; and puts this library's there if it finds none, so that all of a process's libraries share their threads.

%Extension = type { ptr, i32, i32, i32, i32, i32 }   ; name, leaf, subleaf, register, bit, state

declare i32 @TVMFFIFunctionCreate(ptr, ptr, ptr, ptr)
declare i32 @TVMFFIFunctionGetGlobal(ptr, ptr)
declare i32 @TVMFFIFunctionSetGlobal(ptr, ptr, i32)
declare void @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)
declare ptr @strcat(ptr, ptr)

@pool = internal global i64 0                        ; the shared pool's `run`, once the check has passed
@pool.text = internal constant [17 x i8] c"autosparse.pool.1"    ; the number is that of `run`'s convention
@pool.name = internal constant { ptr, i64 } { ptr @pool.text, i64 17 }
@value_error = internal constant [11 x i8] c"ValueError\00"
@runtime_error = internal constant [13 x i8] c"RuntimeError\00"
@lacks = internal constant [21 x i8] c"this processor lacks\00"
@advice = internal constant [83 x i8] c" which the module's sparse kernels need: build it here, or with target='x86-64-v3'\00"

; Returns false, with an error that names them, if any extensions are missing.
define internal i1 @check_processor() {
entry:
  %message = alloca [1024 x i8]
  store i8 0, ptr %message
  call ptr @strcat(ptr %message, ptr @lacks)
  br label %next
next:
  %row = phi ptr [ @extensions, %entry ], [ %row.next, %test ], [ %row.next, %note ]
  %fine = phi i1 [ true, %entry ], [ %fine, %test ], [ false, %note ]
  %extension = load %Extension, ptr %row
  %name = extractvalue %Extension %extension, 0
  %row.next = getelementptr %Extension, ptr %row, i32 1
  %end = icmp eq ptr %name, null
  br i1 %end, label %decide, label %test
test:
  %present = call i1 @has(%Extension %extension)
  br i1 %present, label %next, label %note
note:
  call ptr @strcat(ptr %message, ptr %name)
  br label %next
decide:
  br i1 %fine, label %done, label %fail
fail:
  call ptr @strcat(ptr %message, ptr @advice)
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @runtime_error, ptr %message)
  br label %done
done:
  ret i1 %fine
}

define internal i64 @shared_pool() {
entry:
  %handle = alloca ptr
  store ptr null, ptr %handle
  call i32 @TVMFFIFunctionGetGlobal(ptr @pool.name, ptr %handle)
  %found = load ptr, ptr %handle
  %none = icmp eq ptr %found, null
  br i1 %none, label %publish, label %done
publish:
  call void @stay_loaded()
  call i32 @TVMFFIFunctionCreate(ptr null, ptr @__tvm_ffi_run, ptr null, ptr %handle)
  %own = load ptr, ptr %handle
  call i32 @TVMFFIFunctionSetGlobal(ptr @pool.name, ptr %own, i32 1)
  br label %done
done:
  %run = load i64, ptr %handle
  ret i64 %run
}

; launch(kernel, tasks, threads, args...) is the pool's `run`.
define i32 @__tvm_ffi_launch(ptr %self, ptr %args, i32 %count, ptr %returned) {
entry:
  %known = load atomic i64, ptr @pool acquire, align 8
  %first = icmp eq i64 %known, 0
  br i1 %first, label %check, label %call
check:
  %fits = call i1 @check_processor()
  br i1 %fits, label %find, label %fail
find:
  %found = call i64 @shared_pool()
  store atomic i64 %found, ptr @pool release, align 8
  br label %call
call:
  %run = phi i64 [ %known, %entry ], [ %found, %find ]
  %status = call i32 @TVMFFIFunctionCall(i64 %run, ptr %args, i32 %count, ptr %returned)
  ret i32 %status
fail:
  ret i32 -1
}

; launch_or_fail(message, kernel, ...) raises the message, a tensor of C text, if any task returns other than 0.
define i32 @__tvm_ffi_launch_or_fail(ptr %self, ptr %args, i32 %count, ptr %returned) {
entry:
  %rest = getelementptr %Any, ptr %args, i32 1
  %rest.count = sub i32 %count, 1
  %status = call i32 @__tvm_ffi_launch(ptr %self, ptr %rest, i32 %rest.count, ptr %returned)
  %ran = icmp eq i32 %status, 0
  br i1 %ran, label %inspect, label %done
inspect:
  %answer = load %Any, ptr %returned
  %flag = extractvalue %Any %answer, 2
  %fine = icmp eq i64 %flag, 0
  br i1 %fine, label %done, label %fail
fail:
  %tensor.at = getelementptr %Any, ptr %args, i32 0, i32 2
  %tensor = load ptr, ptr %tensor.at
  %data.at = getelementptr i8, ptr %tensor, i32 24   ; its DLTensor follows the object's header
  %message = load ptr, ptr %data.at
  call void @TVMFFIErrorSetRaisedFromCStr(ptr @value_error, ptr %message)
  ret i32 -1
done:
  ret i32 %status
}
