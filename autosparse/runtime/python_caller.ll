; A Python built-in, `call(first, *args)`, that calls a TVM FFI function without the GIL and returns its integer.
; It follows pool.ll in one module, and uses only Python's stable ABI.
;
; `first` is bytes: the function and its first arguments, as TVMFFIAny. Each further argument is an integer,
; a contiguous buffer such as a NumPy array, or the tuple of an array's address and its number of elements.

%Tensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }  ; DLTensor: data, device (two), axes, dtype, shape...
%Buffer = type { ptr, ptr, i64, i64, [6 x i64] }           ; Py_buffer: data, owner, bytes, item size...
%Array = type { %Tensor, i64, %Buffer }                    ; with its one side between them

declare ptr @PyBytes_AsString(ptr)
declare i64 @PyBytes_Size(ptr)
declare i32 @PyObject_CheckBuffer(ptr)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare void @PyBuffer_Release(ptr)
declare i32 @PyIndex_Check(ptr)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_FromLongLong(i64)
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)

@call_name = internal constant [5 x i8] c"call\00"
@call_definition = internal global { ptr, ptr, i32, ptr } { ptr @call_name, ptr @call, i32 128, ptr null } ; METH_FASTCALL

; Write the object to %any, which points to %array if it is one. Returns false with Python's error set.
define internal i1 @convert(ptr %object, ptr %any, ptr %array) {
entry:
  store %Array zeroinitializer, ptr %array
  %buffer = getelementptr %Array, ptr %array, i32 0, i32 2
  %has.buffer = call i32 @PyObject_CheckBuffer(ptr %object)
  %is.buffer = icmp ne i32 %has.buffer, 0
  br i1 %is.buffer, label %borrow, label %other
borrow:
  %status = call i32 @PyObject_GetBuffer(ptr %object, ptr %buffer, i32 0)
  %borrowed = icmp eq i32 %status, 0
  br i1 %borrowed, label %measure, label %failed
measure:
  %view = load %Buffer, ptr %buffer
  %view.data = extractvalue %Buffer %view, 0
  %bytes = extractvalue %Buffer %view, 2
  %item = extractvalue %Buffer %view, 3
  %view.length = udiv i64 %bytes, %item
  br label %tensor
other:
  %has.index = call i32 @PyIndex_Check(ptr %object)
  %is.integer = icmp ne i32 %has.index, 0
  br i1 %is.integer, label %integer, label %pair
integer:
  %number = call i64 @PyLong_AsLongLong(ptr %object)
  %boxed = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %number, 2
  store %Any %boxed, ptr %any
  ret i1 true
pair:
  %length.object = call ptr @PyTuple_GetItem(ptr %object, i64 1)
  %is.pair = icmp ne ptr %length.object, null
  br i1 %is.pair, label %unpack, label %failed
unpack:
  %address.object = call ptr @PyTuple_GetItem(ptr %object, i64 0)
  %address = call i64 @PyLong_AsLongLong(ptr %address.object)
  %pair.data = inttoptr i64 %address to ptr
  %pair.length = call i64 @PyLong_AsLongLong(ptr %length.object)
  br label %tensor
tensor:
  %data = phi ptr [ %view.data, %measure ], [ %pair.data, %unpack ]
  %length = phi i64 [ %view.length, %measure ], [ %pair.length, %unpack ]
  %side = getelementptr %Array, ptr %array, i32 0, i32 1
  store i64 %length, ptr %side
  %with.data = insertvalue %Tensor { ptr null, i32 1, i32 0, i32 1, i32 0, ptr null, ptr null, i64 0 }, ptr %data, 0
  %with.shape = insertvalue %Tensor %with.data, ptr %side, 5
  store %Tensor %with.shape, ptr %array
  %pointer = ptrtoint ptr %array to i64
  %pointing = insertvalue %Any { i32 7, i32 0, i64 0 }, i64 %pointer, 2     ; type 7 is a DLTensor*
  store %Any %pointing, ptr %any
  ret i1 true
failed:
  ret i1 false
}

define internal ptr @call(ptr %self, ptr %objects, i64 %count) {
entry:
  %first = load ptr, ptr %objects
  %first.data = call ptr @PyBytes_AsString(ptr %first)
  %first.bytes = call i64 @PyBytes_Size(ptr %first)
  %first.count = udiv i64 %first.bytes, 16
  %last.first = sub i64 %first.count, 1
  %total = add i64 %last.first, %count
  %all = alloca %Any, i64 %total
  %arrays = alloca %Array, i64 %count
  %returned = alloca %Any
  call void @llvm.memcpy.p0.p0.i64(ptr %all, ptr %first.data, i64 %first.bytes, i1 false)
  br label %next
next:
  %n = phi i64 [ 1, %entry ], [ %n.next, %argument ]
  %more = icmp ult i64 %n, %count
  br i1 %more, label %argument, label %run
argument:
  %object.at = getelementptr ptr, ptr %objects, i64 %n
  %object = load ptr, ptr %object.at
  %place = add i64 %last.first, %n
  %any = getelementptr %Any, ptr %all, i64 %place
  %array = getelementptr %Array, ptr %arrays, i64 %n
  %converted = call i1 @convert(ptr %object, ptr %any, ptr %array)
  %n.next = add i64 %n, 1
  br i1 %converted, label %next, label %finish
run:
  %function.at = getelementptr %Any, ptr %all, i32 0, i32 2
  %function = load i64, ptr %function.at
  %arguments = getelementptr %Any, ptr %all, i32 1
  %arguments.count = sub i64 %total, 1
  %arguments.short = trunc i64 %arguments.count to i32
  store %Any zeroinitializer, ptr %returned
  %thread = call ptr @PyEval_SaveThread()
  call i32 @TVMFFIFunctionCall(i64 %function, ptr %arguments, i32 %arguments.short, ptr %returned)
  call void @PyEval_RestoreThread(ptr %thread)
  %answer.at = getelementptr %Any, ptr %returned, i32 0, i32 2
  %answer = load i64, ptr %answer.at
  %integer = call ptr @PyLong_FromLongLong(i64 %answer)
  br label %finish
finish:
  %result = phi ptr [ %integer, %run ], [ null, %argument ]
  br label %look
look:
  %done = phi i64 [ 1, %finish ], [ %done.next, %release ]
  %left = icmp ult i64 %done, %n
  br i1 %left, label %release, label %return
release:                                                   ; a buffer that was never borrowed has no owner
  %buffer = getelementptr %Array, ptr %arrays, i64 %done, i32 2
  call void @PyBuffer_Release(ptr %buffer)
  %done.next = add i64 %done, 1
  br label %look
return:
  ret ptr %result
}

; python_caller() returns the address of the built-in's PyMethodDef.
define i32 @__tvm_ffi_python_caller(ptr %self, ptr %args, i32 %count, ptr %returned) {
  %address = ptrtoint ptr @call_definition to i64
  %boxed = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %address, 2
  store %Any %boxed, ptr %returned
  ret i32 0
}
