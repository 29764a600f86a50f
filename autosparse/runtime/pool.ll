; The thread pool. `run(kernel, tasks, threads, args...)` calls `kernel(task, thread, args...)` for
; every task, and returns the bitwise or of the results. Kernels cannot fail: they are built without
; checks, and allocate nothing.
;
; Each thread starts on its own range of tasks, so that repeated calls find their data in the same
; cache, and then takes what is left of the others' ranges. The caller is thread 0. It never waits
; for a worker that has not begun, so a worker that another library keeps off its core costs nothing.
;
; torch's OpenMP threads spin for milliseconds after each operator without giving way, which would
; leave the workers no core. `run_beside_torch` therefore borrows those threads instead.

%Any = type { i32, i32, i64 }                        ; TVMFFIAny: type, padding, value
%Line = type { i64, [15 x i64] }                     ; a counter with two cache lines to itself
%Job = type { ptr, i32, i64, i64, ptr, i64 }         ; args, their count, tasks, threads, a %Line for
                                                     ; each thread, the result
%Mailbox = type { i64, i64, [14 x i64], [16 x i64], [16 x i64] } ; state, asleep, gap, mutex, condition

; A mailbox's state: 0 idle, 1 a job is on offer, 2 the worker has taken it.
@mailboxes = internal global [256 x %Mailbox] zeroinitializer, align 128
@job = internal global ptr null, align 128
@busy = internal global i64 0, align 128             ; whether some caller has the workers
@started = internal global i64 1                     ; threads so far, with the caller
@openmp = internal global [3 x ptr] zeroinitializer  ; GOMP_parallel, omp_get_thread_num, omp_get_max_threads

declare i32 @TVMFFIFunctionCall(i64, ptr, i32, ptr)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @dladdr(ptr, ptr)
declare ptr @dlopen(ptr, i32)

; Workers never end, so a shared library that holds this code must never be unloaded.
define internal void @stay_loaded() {
entry:
  %info = alloca [4 x ptr]                           ; Dl_info, which starts with the file's name
  %found = call i32 @dladdr(ptr @stay_loaded, ptr %info)
  %in.library = icmp ne i32 %found, 0
  br i1 %in.library, label %hold, label %done
hold:
  %name = load ptr, ptr %info
  call ptr @dlopen(ptr %name, i32 1)                 ; RTLD_LAZY, and never closed
  br label %done
done:
  ret void
}

; Run tasks as thread %me until none is left.
define internal void @work(ptr %job, i64 %me) {
entry:
  %args = load ptr, ptr %job
  %count.at = getelementptr %Job, ptr %job, i32 0, i32 1
  %count = load i32, ptr %count.at
  %tasks.at = getelementptr %Job, ptr %job, i32 0, i32 2
  %tasks = load i64, ptr %tasks.at
  %threads.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  %lines.at = getelementptr %Job, ptr %job, i32 0, i32 4
  %lines = load ptr, ptr %lines.at
  %kernel.at = getelementptr %Any, ptr %args, i32 0, i32 2
  %kernel = load i64, ptr %kernel.at
  ; The kernel's arguments are the caller's, with this task and thread in place of the totals.
  %own = alloca %Any, i32 %count
  %count64 = zext i32 %count to i64
  %bytes = mul i64 %count64, 16
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %args, i64 %bytes, i1 false)
  %passed = getelementptr %Any, ptr %own, i32 1
  %passed.count = sub i32 %count, 1
  %task.at = getelementptr %Any, ptr %own, i32 1, i32 2
  %me.at = getelementptr %Any, ptr %own, i32 2, i32 2
  store i64 %me, ptr %me.at
  %returned = alloca %Any
  br label %visit
visit:
  %visited = phi i64 [ 0, %entry ], [ %visited.next, %leave ]
  %ahead = add i64 %me, %visited
  %owner = urem i64 %ahead, %threads
  %line = getelementptr %Line, ptr %lines, i64 %owner
  %first.scaled = mul i64 %owner, %tasks
  %first = udiv i64 %first.scaled, %threads
  %end.scaled = add i64 %first.scaled, %tasks
  %end = udiv i64 %end.scaled, %threads
  br label %claim
claim:
  %claimed = atomicrmw add ptr %line, i64 1 seq_cst    ; also drains the last task's streaming stores
  %task = add i64 %first, %claimed
  %exists = icmp ult i64 %task, %end
  br i1 %exists, label %call, label %leave
call:
  store i64 %task, ptr %task.at
  store %Any zeroinitializer, ptr %returned
  call i32 @TVMFFIFunctionCall(i64 %kernel, ptr %passed, i32 %passed.count, ptr %returned)
  %flag.at = getelementptr %Any, ptr %returned, i32 0, i32 2
  %flag = load i64, ptr %flag.at
  %plain = icmp eq i64 %flag, 0
  br i1 %plain, label %claim, label %note
note:
  %result.at = getelementptr %Job, ptr %job, i32 0, i32 5
  atomicrmw or ptr %result.at, i64 %flag seq_cst
  br label %claim
leave:
  %visited.next = add i64 %visited, 1
  %more = icmp ult i64 %visited.next, %threads
  br i1 %more, label %visit, label %done
done:
  ret void
}

; A worker looks for an offer 200 times, giving way to other threads between looks, and then sleeps.
define internal ptr @worker(ptr %number) {
entry:
  %me = ptrtoint ptr %number to i64
  %state = getelementptr %Mailbox, ptr @mailboxes, i64 %me
  %asleep = getelementptr %Mailbox, ptr %state, i32 0, i32 1
  %mutex = getelementptr %Mailbox, ptr %state, i32 0, i32 3
  %condition = getelementptr %Mailbox, ptr %state, i32 0, i32 4
  br label %look
look:
  %looks = phi i32 [ 0, %entry ], [ 0, %serve ], [ 0, %take ], [ %looks.next, %yield ], [ 0, %wake ]
  %seen = load atomic i64, ptr %state seq_cst, align 8
  %offered = icmp eq i64 %seen, 1
  br i1 %offered, label %take, label %idle
take:
  %swap = cmpxchg ptr %state, i64 1, i64 2 seq_cst seq_cst
  %taken = extractvalue { i64, i1 } %swap, 1
  br i1 %taken, label %serve, label %look
serve:
  %job = load ptr, ptr @job
  call void @work(ptr %job, i64 %me)
  store atomic i64 0, ptr %state seq_cst, align 8
  br label %look
idle:
  %looks.next = add i32 %looks, 1
  %patient = icmp ult i32 %looks, 200
  br i1 %patient, label %yield, label %doze
yield:
  call i32 @sched_yield()
  br label %look
doze:
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i64 1, ptr %asleep seq_cst, align 8
  %last = load atomic i64, ptr %state seq_cst, align 8
  %quiet = icmp eq i64 %last, 0
  br i1 %quiet, label %sleep, label %wake
sleep:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %wake
wake:
  store atomic i64 0, ptr %asleep seq_cst, align 8
  call i32 @pthread_mutex_unlock(ptr %mutex)
  br label %look
}

; Offer the job to worker %i, starting or waking it as needed. If it cannot start, others do its share.
define internal void @offer(i64 %i) {
entry:
  %thread = alloca i64
  %state = getelementptr %Mailbox, ptr @mailboxes, i64 %i
  %asleep = getelementptr %Mailbox, ptr %state, i32 0, i32 1
  %mutex = getelementptr %Mailbox, ptr %state, i32 0, i32 3
  %condition = getelementptr %Mailbox, ptr %state, i32 0, i32 4
  store atomic i64 1, ptr %state seq_cst, align 8
  %started = load i64, ptr @started
  %new = icmp uge i64 %i, %started
  br i1 %new, label %start, label %check
start:
  %started.next = add i64 %i, 1
  store i64 %started.next, ptr @started
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  call void @stay_loaded()
  %number = inttoptr i64 %i to ptr
  call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr %number)
  ret void
check:
  %sleeping = atomicrmw xchg ptr %asleep, i64 0 seq_cst
  %awake = icmp eq i64 %sleeping, 0
  br i1 %awake, label %done, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr %mutex)           ; free only once the worker really waits
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done
done:
  ret void
}

; Take the offer back from worker %i, or else wait until it has finished.
define internal void @retract(i64 %i) {
entry:
  %state = getelementptr %Mailbox, ptr @mailboxes, i64 %i
  cmpxchg ptr %state, i64 1, i64 0 seq_cst seq_cst
  br label %look
look:
  %looks = phi i64 [ 0, %entry ], [ %looks.next, %wait ], [ %looks.next, %yield ]
  %seen = load atomic i64, ptr %state seq_cst, align 8
  %idle = icmp eq i64 %seen, 0
  br i1 %idle, label %done, label %wait
wait:
  %looks.next = add i64 %looks, 1
  %patient = icmp ult i64 %looks, 20000
  br i1 %patient, label %look, label %yield
yield:
  call i32 @sched_yield()
  br label %look
done:
  ret void
}

; What each of OpenMP's threads does. The team keeps its size, since changing it is slow.
define internal void @member(ptr %job) {
entry:
  %openmp = load [3 x ptr], ptr @openmp
  %thread_num = extractvalue [3 x ptr] %openmp, 1
  %me.short = call i32 %thread_num()
  %me = zext i32 %me.short to i64
  %threads.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  %wanted = icmp ult i64 %me, %threads
  br i1 %wanted, label %help, label %done
help:
  call void @work(ptr %job, i64 %me)
  br label %done
done:
  ret void
}

define internal i32 @launch(ptr %args, i32 %count, ptr %returned, ptr %parallel) {
entry:
  %tasks.at = getelementptr %Any, ptr %args, i32 1, i32 2
  %tasks = load i64, ptr %tasks.at
  %threads.at = getelementptr %Any, ptr %args, i32 2, i32 2
  %threads = load i64, ptr %threads.at
  %lines = alloca %Line, i64 %threads, align 128
  %bytes = mul i64 %threads, 128
  call void @llvm.memset.p0.i64(ptr %lines, i8 0, i64 %bytes, i1 false)
  %job = alloca %Job, align 128
  %job.0 = insertvalue %Job zeroinitializer, ptr %args, 0
  %job.1 = insertvalue %Job %job.0, i32 %count, 1
  %job.2 = insertvalue %Job %job.1, i64 %tasks, 2
  %job.3 = insertvalue %Job %job.2, i64 %threads, 3
  %job.4 = insertvalue %Job %job.3, ptr %lines, 4
  store %Job %job.4, ptr %job
  %single = icmp eq i64 %threads, 1
  br i1 %single, label %alone, label %choose
choose:
  %own = icmp eq ptr %parallel, null
  br i1 %own, label %acquire, label %ask
ask:
  %openmp = load [3 x ptr], ptr @openmp
  %max_threads = extractvalue [3 x ptr] %openmp, 2
  %team = call i32 %max_threads()
  %has.team = icmp ugt i32 %team, 1
  br i1 %has.team, label %borrow, label %acquire
borrow:
  call void %parallel(ptr @member, ptr %job, i32 0, i32 0)
  br label %done
acquire:                                             ; a second caller at the same time works alone
  %was = atomicrmw xchg ptr @busy, i64 1 seq_cst
  %free = icmp eq i64 %was, 0
  br i1 %free, label %post, label %alone
post:
  store ptr %job, ptr @job
  br label %offer
offer:
  %i = phi i64 [ 1, %post ], [ %i.next, %offer ]
  call void @offer(i64 %i)
  %i.next = add i64 %i, 1
  %more.offers = icmp ult i64 %i.next, %threads
  br i1 %more.offers, label %offer, label %share
share:
  call void @work(ptr %job, i64 0)
  br label %retract
retract:
  %j = phi i64 [ 1, %share ], [ %j.next, %retract ]
  call void @retract(i64 %j)
  %j.next = add i64 %j, 1
  %more.workers = icmp ult i64 %j.next, %threads
  br i1 %more.workers, label %retract, label %release
release:
  store atomic i64 0, ptr @busy seq_cst, align 8
  br label %done
alone:
  call void @work(ptr %job, i64 0)
  br label %done
done:
  %result.at = getelementptr %Job, ptr %job, i32 0, i32 5
  %result = load i64, ptr %result.at
  %boxed = insertvalue %Any { i32 1, i32 0, i64 0 }, i64 %result, 2    ; type 1 is an integer
  store %Any %boxed, ptr %returned
  ret i32 0
}

define i32 @__tvm_ffi_run(ptr %self, ptr %args, i32 %count, ptr %returned) {
  %status = call i32 @launch(ptr %args, i32 %count, ptr %returned, ptr null)
  ret i32 %status
}

define i32 @__tvm_ffi_run_beside_torch(ptr %self, ptr %args, i32 %count, ptr %returned) {
  %parallel = load ptr, ptr @openmp
  %status = call i32 @launch(ptr %args, i32 %count, ptr %returned, ptr %parallel)
  ret i32 %status
}

; use_openmp(n, address) sets element n of @openmp.
define i32 @__tvm_ffi_use_openmp(ptr %self, ptr %args, i32 %count, ptr %returned) {
  %all = load [2 x %Any], ptr %args
  %n = extractvalue [2 x %Any] %all, 0, 2
  %address = extractvalue [2 x %Any] %all, 1, 2
  %at = getelementptr i64, ptr @openmp, i64 %n
  store i64 %address, ptr %at
  ret i32 0
}

; A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
define i32 @__tvm_ffi_forget_workers(ptr %self, ptr %args, i32 %count, ptr %returned) {
  call void @llvm.memset.p0.i64(ptr @mailboxes, i8 0, i64 98304, i1 false)
  store i64 1, ptr @started
  store i64 0, ptr @busy
  store i64 0, ptr @openmp
  ret i32 0
}

; A kernel for `run` that copies memory: copy(task, thread, tasks, target, source, bytes).
define i32 @__tvm_ffi_copy(ptr %self, ptr %args, i32 %count, ptr %returned) {
  %all = load [6 x %Any], ptr %args
  %task = extractvalue [6 x %Any] %all, 0, 2
  %tasks = extractvalue [6 x %Any] %all, 2, 2
  %target = extractvalue [6 x %Any] %all, 3, 2
  %source = extractvalue [6 x %Any] %all, 4, 2
  %size = extractvalue [6 x %Any] %all, 5, 2
  %first.scaled = mul i64 %task, %size
  %first = udiv i64 %first.scaled, %tasks
  %end.scaled = add i64 %first.scaled, %size
  %end = udiv i64 %end.scaled, %tasks
  %bytes = sub i64 %end, %first
  %to = add i64 %target, %first
  %to.at = inttoptr i64 %to to ptr
  %from = add i64 %source, %first
  %from.at = inttoptr i64 %from to ptr
  call void @llvm.memcpy.p0.p0.i64(ptr %to.at, ptr %from.at, i64 %bytes, i1 false)
  ret i32 0
}

; Call the kernel that is a wrapper's third argument, without the wrapper's own %skipped arguments.
define internal i32 @call_wrapped(ptr %args, i32 %count, i32 %skipped, ptr %returned) {
  %own.count = sub i32 %count, %skipped
  %own = alloca %Any, i32 %own.count
  %own.count64 = zext i32 %own.count to i64
  %own.bytes = mul i64 %own.count64, 16
  %rest = getelementptr %Any, ptr %args, i32 %skipped
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %rest, i64 %own.bytes, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %own, ptr %args, i64 32, i1 false)    ; the task and the thread
  %kernel.at = getelementptr %Any, ptr %args, i32 2, i32 2
  %kernel = load i64, ptr %kernel.at
  %status = call i32 @TVMFFIFunctionCall(i64 %kernel, ptr %own, i32 %own.count, ptr %returned)
  ret i32 %status
}

; A kernel for `run` that calls another, on the thread's own copy of an operand that is off the cache lines:
; realigned(task, thread, kernel, bytes, stride, memory, arguments..., operand, result).
; A thread's arguments last for the whole run, so its first task leaves the copy there for the later ones.
define i32 @__tvm_ffi_realigned(ptr %self, ptr %args, i32 %count, ptr %returned) {
entry:
  %first = load [6 x %Any], ptr %args
  %operand.place = sub i32 %count, 2
  %operand.at = getelementptr %Any, ptr %args, i32 %operand.place, i32 2
  %operand = load ptr, ptr %operand.at               ; a DLTensor, which starts with its data
  %data = load ptr, ptr %operand
  %address = ptrtoint ptr %data to i64
  %offset = and i64 %address, 63
  %is.aligned = icmp eq i64 %offset, 0
  br i1 %is.aligned, label %call, label %copy
copy:
  %thread = extractvalue [6 x %Any] %first, 1, 2
  %bytes = extractvalue [6 x %Any] %first, 3, 2
  %stride = extractvalue [6 x %Any] %first, 4, 2
  %memory.at = getelementptr %Any, ptr %args, i32 5, i32 2
  %memory.tensor = load ptr, ptr %memory.at
  %memory = load ptr, ptr %memory.tensor
  %start = mul i64 %thread, %stride
  %tensor = getelementptr i8, ptr %memory, i64 %start  ; a cache line for the new DLTensor, and then its data
  %moved = getelementptr i8, ptr %tensor, i64 64
  call void @llvm.memcpy.p0.p0.i64(ptr %tensor, ptr %operand, i64 48, i1 false)
  call void @llvm.memcpy.p0.p0.i64(ptr %moved, ptr %data, i64 %bytes, i1 false)
  store ptr %moved, ptr %tensor
  store ptr %tensor, ptr %operand.at
  br label %call
call:
  %status = call i32 @call_wrapped(ptr %args, i32 %count, i32 4, ptr %returned)
  ret i32 %status
}

; A kernel for `run` that calls another, after a worker has read each cache line of the operand in order:
; swept(task, thread, kernel, bytes, arguments..., operand, result). Only a worker's first task does so.
define i32 @__tvm_ffi_swept(ptr %self, ptr %args, i32 %count, ptr %returned) {
entry:
  %first = load [4 x %Any], ptr %args
  %thread = extractvalue [4 x %Any] %first, 1, 2
  %bytes = extractvalue [4 x %Any] %first, 3, 2
  %bytes.at = getelementptr %Any, ptr %args, i32 3, i32 2
  store i64 0, ptr %bytes.at
  %operand.place = sub i32 %count, 2
  %operand.at = getelementptr %Any, ptr %args, i32 %operand.place, i32 2
  %operand = load ptr, ptr %operand.at
  %data = load ptr, ptr %operand
  %is.caller = icmp eq i64 %thread, 0
  br i1 %is.caller, label %call, label %sweep
sweep:
  %offset = phi i64 [ 0, %entry ], [ %offset.next, %sweep ]
  %line = getelementptr i8, ptr %data, i64 %offset
  load volatile i8, ptr %line
  %offset.next = add i64 %offset, 64
  %more = icmp ult i64 %offset.next, %bytes
  br i1 %more, label %sweep, label %call
call:
  %status = call i32 @call_wrapped(ptr %args, i32 %count, i32 2, ptr %returned)
  ret i32 %status
}
