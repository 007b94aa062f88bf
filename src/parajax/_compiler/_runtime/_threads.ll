; The threads that run kernels, and XLA's way to them. _threads.py fills in the dollar signs.
;
; A kernel starts on the caller's thread, and calls `parallel_for` for each map, also from within a
; task. That puts a job on the queue, with a vacancy for each helper that it could use. The caller
; and its helpers take tasks from one counter. The caller then closes the vacancies that are left, so
; it never waits for a helper that has not begun.
;
; A call has a seat for each of its threads, with scratch memory of its own. The caller has seat 0,
; and a helper must find a free one. So nested maps together have no more threads than the call.
;
; A call's `header` is i64s: its numbers of buffers and of threads, and then three distances within
; the last buffer: to the kernel's own scratch memory, to seat 0's, and from one seat's to the next.
;
; A kernel polls a word, and calls `attend` if that is set. For most threads it is the call's stop
; flag. Python's main thread polls `@attention` instead, which a timer sets ten times a second, and
; then runs the signal handlers that are due, in the middle of its kernel.

; The stop flag, a byte for each seat that is taken, seat 0's scratch memory, the bytes to the next
; seat's, the number of threads, and the status.
%Call = type { ptr, ptr, ptr, i64, i64, i32 }
; What a kernel's `%thread` points to: its scratch memory and the call's number of threads, which it
; reads, and the call, the seat, and the word that it polls if that is not the stop flag.
%Thread = type { ptr, i64, ptr, i64, ptr }
; One `parallel_for`: the next task, and apart from that the function, closure, count and call.
%Tasks = type { i64, [15 x i64], { ptr, ptr, i64, ptr } }
; Vacancies left, the tasks or null if free, threads not finished, and the lock for the caller's sleep.
%Job = type { i64, ptr, i64, ptr, [12 x i64] }
; Whether it is asleep, and the lock that it sleeps on.
%Worker = type { i64, ptr, [14 x i64] }
; A kernel that XLA may call: its key, the next in its bucket, its code, and the calls in it.
%Node = type { i64, ptr, ptr, i64 }

; Whatever is written lies 128 bytes apart, since processors fetch cache lines in pairs.
@queue = internal global [16 x %Job] zeroinitializer, align 128
@workers = internal global [$most_workers x %Worker] zeroinitializer, align 128
@started = internal global [16 x i64] zeroinitializer, align 128
@looking = internal global [16 x i64] zeroinitializer, align 128 ; workers awake and without work
@attention = internal global [32 x i32] zeroinitializer, align 128
@watched = internal global ptr null, align 128 ; the stop flag of the main thread's innermost call
@main_state = internal global ptr null ; its `PyThreadState`
@timer = internal global %Worker zeroinitializer, align 128
@buckets = internal global [1024 x ptr] zeroinitializer, align 128
@no_code = internal constant [46 x i8] c"parajax could not compile this kernel again.\0A\00"

define internal ptr @new_lock() {
  %lock = call ptr @parajax_allocate_lock()
  call i32 @parajax_acquire_lock(ptr %lock, i32 1)
  ret ptr %lock
}

; Record what a kernel or a task has returned. If it has failed, the other threads end too.
define internal void @report(ptr %call, i32 %status) {
entry:
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %failed
failed:
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 5
  atomicrmw or ptr %status.at, i32 %status seq_cst
  %stop = load ptr, ptr %call
  store atomic i32 1, ptr %stop monotonic, align 4
  br label %done
done:
  ret void
}

; Call a kernel or a task with a `%Thread` of its own.
define internal i32 @enter(ptr %function, ptr %closure, i64 %number, ptr %call, ptr %scratch,
                           i64 %seat, ptr %word) {
  %thread = alloca %Thread
  %stop = load ptr, ptr %call
  %threads.at = getelementptr %Call, ptr %call, i64 0, i32 4
  %threads = load i64, ptr %threads.at
  %with.scratch = insertvalue %Thread poison, ptr %scratch, 0
  %with.threads = insertvalue %Thread %with.scratch, i64 %threads, 1
  %with.call = insertvalue %Thread %with.threads, ptr %call, 2
  %with.seat = insertvalue %Thread %with.call, i64 %seat, 3
  %with.word = insertvalue %Thread %with.seat, ptr %word, 4
  store %Thread %with.word, ptr %thread
  %plain = icmp eq ptr %word, null
  %polled = select i1 %plain, ptr %stop, ptr %word
  %status = call i32 %function(ptr %polled, ptr %thread, ptr %closure, i64 %number)
  call void @report(ptr %call, i32 %status)
  ret i32 %status
}

; Run tasks in one seat until none is left, or the call is stopped.
define internal void @work(ptr %tasks, i64 %seat, ptr %word) {
entry:
  %fields.at = getelementptr %Tasks, ptr %tasks, i64 0, i32 2
  %fields = load { ptr, ptr, i64, ptr }, ptr %fields.at
  %function = extractvalue { ptr, ptr, i64, ptr } %fields, 0
  %closure = extractvalue { ptr, ptr, i64, ptr } %fields, 1
  %count = extractvalue { ptr, ptr, i64, ptr } %fields, 2
  %call = extractvalue { ptr, ptr, i64, ptr } %fields, 3
  %facts = load { ptr, ptr, ptr, i64 }, ptr %call
  %stop = extractvalue { ptr, ptr, ptr, i64 } %facts, 0
  %first = extractvalue { ptr, ptr, ptr, i64 } %facts, 2
  %step = extractvalue { ptr, ptr, ptr, i64 } %facts, 3
  %bytes = mul i64 %step, %seat
  %scratch = getelementptr i8, ptr %first, i64 %bytes
  br label %take
take:
  %number = atomicrmw add ptr %tasks, i64 1 monotonic
  %left = icmp slt i64 %number, %count
  br i1 %left, label %look, label %done
look:
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %running = icmp eq i32 %stopped, 0
  br i1 %running, label %compute, label %drop
compute:
  call i32 @enter(ptr %function, ptr %closure, i64 %number, ptr %call, ptr %scratch, i64 %seat,
                  ptr %word)
  br label %take
drop:
  call void @report(ptr %call, i32 2)
  br label %done
done:
  ret void
}

; The same for a helper, if it finds a free seat. It tries that of its vacancy first.
define internal void @assist(ptr %tasks, i64 %vacancy) {
entry:
  %call.at = getelementptr %Tasks, ptr %tasks, i64 0, i32 2, i32 3
  %call = load ptr, ptr %call.at
  %facts = load { ptr, ptr, ptr, i64, i64 }, ptr %call
  %seats = extractvalue { ptr, ptr, ptr, i64, i64 } %facts, 1
  %threads = extractvalue { ptr, ptr, ptr, i64, i64 } %facts, 4
  br label %try
try:
  %i = phi i64 [0, %entry], [%next, %taken]
  %sum = add i64 %vacancy, %i
  %seat = urem i64 %sum, %threads
  %flag = getelementptr i8, ptr %seats, i64 %seat
  %outcome = cmpxchg ptr %flag, i8 0, i8 1 seq_cst seq_cst
  %won = extractvalue { i8, i1 } %outcome, 1
  br i1 %won, label %sit, label %taken
taken:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %threads
  br i1 %more, label %try, label %done
sit:
  call void @work(ptr %tasks, i64 %seat, ptr null)
  store atomic i8 0, ptr %flag seq_cst, align 1
  br label %done
done:
  ret void
}

; A vacancy, or 0 if the job has none left.
define internal i64 @take(ptr %job) {
entry:
  br label %try
try:
  %left = load atomic i64, ptr %job seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %swap
swap:
  %fewer = sub i64 %left, 1
  %outcome = cmpxchg ptr %job, i64 %left, i64 %fewer seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %done, label %try
done:
  ret i64 %left
}

; All vacancies on the queue, and a job that has some.
define internal { i64, ptr } @survey() {
entry:
  br label %look
look:
  %i = phi i64 [0, %entry], [%next, %look]
  %before = phi i64 [0, %entry], [%total, %look]
  %earlier = phi ptr [null, %entry], [%found, %look]
  %job = getelementptr %Job, ptr @queue, i64 %i
  %left = load atomic i64, ptr %job seq_cst, align 8
  %total = add i64 %before, %left
  %any = icmp ne i64 %left, 0
  %found = select i1 %any, ptr %job, ptr %earlier
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %look, label %done
done:
  %half = insertvalue { i64, ptr } poison, i64 %total, 0
  %both = insertvalue { i64, ptr } %half, ptr %found, 1
  ret { i64, ptr } %both
}

; Wake one worker, if there are more vacancies than workers that are looking for one.
define internal void @wake() {
entry:
  %survey = call { i64, ptr } @survey()
  %vacancies = extractvalue { i64, ptr } %survey, 0
  %looking = load atomic i64, ptr @looking seq_cst, align 8
  %count = load atomic i64, ptr @started seq_cst, align 8
  %short = icmp sgt i64 %vacancies, %looking
  br i1 %short, label %search, label %done
search:
  %i = phi i64 [0, %entry], [%next, %peek], [%next, %claim]
  %more = icmp ult i64 %i, %count
  br i1 %more, label %peek, label %done
peek:
  %next = add i64 %i, 1
  %worker = getelementptr %Worker, ptr @workers, i64 %i
  %state = load atomic i64, ptr %worker seq_cst, align 8
  %asleep = icmp ne i64 %state, 0
  br i1 %asleep, label %claim, label %search
claim:
  %outcome = cmpxchg ptr %worker, i64 1, i64 0 seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %release, label %search
release:
  atomicrmw add ptr @looking, i64 1 seq_cst
  %lock.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  call void @parajax_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; A worker's life. Whoever gets a vacancy wakes two more, so 64 are up after six rounds.
define void @serve(ptr %unused) {
entry:
  %number = atomicrmw add ptr @started, i64 1 seq_cst
  %me = getelementptr %Worker, ptr @workers, i64 %number
  %lock = call ptr @new_lock()
  %lock.at = getelementptr %Worker, ptr %me, i64 0, i32 1
  store ptr %lock, ptr %lock.at
  br label %idle
idle:
  atomicrmw add ptr @looking, i64 1 seq_cst
  br label %look
look:
  %spins = phi i64 [0, %idle], [0, %sleep], [%spun, %spin]
  %survey = call { i64, ptr } @survey()
  %job = extractvalue { i64, ptr } %survey, 1
  %empty = icmp eq ptr %job, null
  br i1 %empty, label %spin, label %try
try:
  %vacancy = call i64 @take(ptr %job)
  %lost = icmp eq i64 %vacancy, 0
  br i1 %lost, label %spin, label %help
spin:
  $pause
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $spins
  br i1 %patient, label %look, label %tire
tire:
  ; A vacancy that was offered meanwhile has woken nobody, since this worker was still looking.
  store atomic i64 1, ptr %me seq_cst, align 8
  atomicrmw sub ptr @looking, i64 1 seq_cst
  call void @wake()
  br label %sleep
sleep:
  call i32 @parajax_acquire_lock(ptr %lock, i32 1)
  br label %look
help:
  atomicrmw sub ptr @looking, i64 1 seq_cst
  call void @wake()
  call void @wake()
  %tasks.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %tasks = load ptr, ptr %tasks.at
  call void @assist(ptr %tasks, i64 %vacancy)
  %open.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %open = atomicrmw sub ptr %open.at, i64 1 seq_cst
  %last = icmp eq i64 %open, 1
  br i1 %last, label %rouse, label %idle
rouse:
  %callers.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %callers = load ptr, ptr %callers.at
  call void @parajax_release_lock(ptr %callers)
  br label %idle
}

; Run a kernel. Bit 0 of the result means a row's error, and bit 1 that it was stopped.
define i32 @run(ptr %kernel, ptr %buffers, ptr %header, i64 %rows, ptr %flag, ptr %word) {
  %call = alloca %Call, align 128
  %private = alloca [32 x i32], align 128
  store i32 0, ptr %private
  %unwatched = icmp eq ptr %flag, null
  %stop = select i1 %unwatched, ptr %private, ptr %flag
  %sizes = load [5 x i64], ptr %header
  %count = extractvalue [5 x i64] %sizes, 0
  %threads = extractvalue [5 x i64] %sizes, 1
  %to.own = extractvalue [5 x i64] %sizes, 2
  %to.first = extractvalue [5 x i64] %sizes, 3
  %step = extractvalue [5 x i64] %sizes, 4
  %last = sub i64 %count, 1
  %scratch.at = getelementptr ptr, ptr %buffers, i64 %last
  %scratch = load ptr, ptr %scratch.at
  %own = getelementptr i8, ptr %scratch, i64 %to.own
  %first = getelementptr i8, ptr %scratch, i64 %to.first
  %seats = alloca i8, i64 %threads, align 128
  call void @llvm.memset.p0.i64(ptr %seats, i8 0, i64 %threads, i1 false)
  store i8 1, ptr %seats
  %with.stop = insertvalue %Call zeroinitializer, ptr %stop, 0
  %with.seats = insertvalue %Call %with.stop, ptr %seats, 1
  %with.first = insertvalue %Call %with.seats, ptr %first, 2
  %with.step = insertvalue %Call %with.first, i64 %step, 3
  %with.threads = insertvalue %Call %with.step, i64 %threads, 4
  store %Call %with.threads, ptr %call
  call i32 @enter(ptr %kernel, ptr %buffers, i64 %rows, ptr %call, ptr %own, i64 0, ptr %word)
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %status = load i32, ptr %status.at
  ret i32 %status
}

; Call `function` with each number below `count`, on any of the call's threads. Gives its status.
define i32 @parallel_for(ptr %thread, ptr %function, ptr %closure, i64 %count) {
entry:
  %tasks = alloca %Tasks, align 128
  %fields = load %Thread, ptr %thread
  %threads = extractvalue %Thread %fields, 1
  %call = extractvalue %Thread %fields, 2
  %seat = extractvalue %Thread %fields, 3
  %word = extractvalue %Thread %fields, 4
  store i64 0, ptr %tasks
  %with.function = insertvalue { ptr, ptr, i64, ptr } poison, ptr %function, 0
  %with.closure = insertvalue { ptr, ptr, i64, ptr } %with.function, ptr %closure, 1
  %with.count = insertvalue { ptr, ptr, i64, ptr } %with.closure, i64 %count, 2
  %with.call = insertvalue { ptr, ptr, i64, ptr } %with.count, ptr %call, 3
  %fields.at = getelementptr %Tasks, ptr %tasks, i64 0, i32 2
  store { ptr, ptr, i64, ptr } %with.call, ptr %fields.at
  %few = icmp slt i64 %count, %threads
  %wanted = select i1 %few, i64 %count, i64 %threads
  %helpers = sub i64 %wanted, 1
  %single = icmp slt i64 %helpers, 1
  br i1 %single, label %alone, label %claim
claim:
  %i = phi i64 [0, %entry], [%next, %taken]
  %job = getelementptr %Job, ptr @queue, i64 %i
  %tasks.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %outcome = cmpxchg ptr %tasks.at, ptr null, ptr %tasks seq_cst seq_cst
  %won = extractvalue { ptr, i1 } %outcome, 1
  br i1 %won, label %offer, label %taken
taken:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %claim, label %alone
alone:
  call void @work(ptr %tasks, i64 %seat, ptr %word)
  br label %done
offer:
  %open.at = getelementptr %Job, ptr %job, i64 0, i32 2
  store atomic i64 %wanted, ptr %open.at monotonic, align 8
  store atomic i64 %helpers, ptr %job seq_cst, align 8
  call void @wake()
  call void @wake()
  call void @work(ptr %tasks, i64 %seat, ptr %word)
  %left = atomicrmw xchg ptr %job, i64 0 seq_cst
  atomicrmw sub ptr %open.at, i64 %left seq_cst
  call void @join(ptr %job, ptr %word)
  store atomic ptr null, ptr %tasks.at seq_cst, align 8
  br label %done
done:
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %status = load atomic i32, ptr %status.at seq_cst, align 4
  ret i32 %status
}

; Wait for the helpers. The caller counts as open until it goes to sleep.
define internal void @join(ptr %job, ptr %word) {
entry:
  %open.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %lock.at = getelementptr %Job, ptr %job, i64 0, i32 3
  br label %look
look:
  %spins = phi i64 [0, %entry], [%spun, %spin]
  %open = load atomic i64, ptr %open.at seq_cst, align 8
  %finished = icmp eq i64 %open, 1
  br i1 %finished, label %done, label %spin
spin:
  $pause
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $spins
  br i1 %patient, label %look, label %tire
tire:
  %old = load ptr, ptr %lock.at
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %allocate, label %leave
allocate:
  %new = call ptr @new_lock()
  store ptr %new, ptr %lock.at
  br label %leave
leave:
  %lock = phi ptr [%old, %tire], [%new, %allocate]
  %before = atomicrmw sub ptr %open.at, i64 1 seq_cst
  %last = icmp eq i64 %before, 1
  br i1 %last, label %done, label %sleep
sleep:
  %plain = icmp eq ptr %word, null
  %patience = select i1 %plain, i64 -1, i64 $tick
  %woken = call i32 @parajax_acquire_lock_timed(ptr %lock, i64 %patience, i32 0)
  %late = icmp eq i32 %woken, 0
  br i1 %late, label %listen, label %done
listen:
  call i32 @attend(ptr %word)
  br label %sleep
done:
  ret void
}

; A forked child has none of its parent's workers and calls.
define void @forget_threads() {
  call void @llvm.memset.p0.i64(ptr @queue, i8 0, i64 2048, i1 false)
  %bytes = mul i64 $most_workers, 128
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @started
  store i64 0, ptr @looking
  store %Worker zeroinitializer, ptr @timer
  ret void
}

; `run` for the main thread, which comes with the GIL, and leaves with a handler's exception, if any.
define i32 @run_on_main(ptr %kernel, ptr %buffers, ptr %header, i64 %rows) {
  %flag = alloca [32 x i32], align 128
  store i32 0, ptr %flag
  store atomic i32 0, ptr @attention monotonic, align 4
  %outer = atomicrmw xchg ptr @watched, ptr %flag seq_cst
  call void @wake_timer()
  %state = call ptr @parajax_release_gil()
  store ptr %state, ptr @main_state
  %status = call i32 @run(ptr %kernel, ptr %buffers, ptr %header, i64 %rows, ptr %flag,
                          ptr @attention)
  call void @parajax_take_gil(ptr %state)
  store atomic ptr %outer, ptr @watched monotonic, align 8
  ret i32 %status
}

; Whether a kernel whose word is set must end. If so, the word stays set.
define i32 @attend(ptr %word) {
entry:
  %is.main = icmp eq ptr %word, @attention
  br i1 %is.main, label %look, label %end
look:
  %flag = load ptr, ptr @watched
  %stopped = load atomic i32, ptr %flag monotonic, align 4
  %running = icmp eq i32 %stopped, 0
  br i1 %running, label %handle, label %end
handle:
  %state = load ptr, ptr @main_state
  call void @parajax_take_gil(ptr %state)
  %raised = call i32 @parajax_check_signals()
  call ptr @parajax_release_gil()
  %fine = icmp eq i32 %raised, 0
  br i1 %fine, label %resume, label %stop
resume:
  store atomic i32 0, ptr @attention monotonic, align 4
  ret i32 0
stop:
  store atomic i32 1, ptr %flag monotonic, align 4
  br label %end
end:
  store atomic i32 1, ptr %word monotonic, align 4
  ret i32 1
}

define internal void @wake_timer() {
entry:
  %watched = load atomic ptr, ptr @watched seq_cst, align 8
  %needed = icmp ne ptr %watched, null
  %state = load atomic i64, ptr @timer seq_cst, align 8
  %asleep = icmp ne i64 %state, 0
  %both = and i1 %needed, %asleep
  br i1 %both, label %claim, label %done
claim:
  %outcome = cmpxchg ptr @timer, i64 1, i64 0 seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %release, label %done
release:
  %lock.at = getelementptr %Worker, ptr @timer, i64 0, i32 1
  %lock = load ptr, ptr %lock.at
  call void @parajax_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; The timer's life. After each tick it goes to sleep, and wakes itself if a call is still running.
define void @keep_time(ptr %unused) {
entry:
  %lock = call ptr @new_lock()
  %lock.at = getelementptr %Worker, ptr @timer, i64 0, i32 1
  store ptr %lock, ptr %lock.at
  br label %tick
tick:
  call i32 @parajax_acquire_lock_timed(ptr %lock, i64 $tick, i32 0)
  store atomic i32 1, ptr @attention monotonic, align 4
  store atomic i64 1, ptr @timer seq_cst, align 8
  call void @wake_timer()
  call i32 @parajax_acquire_lock(ptr %lock, i32 1)
  br label %tick
}

define internal ptr @bucket(i64 %key) {
  %place = and i64 %key, 1023
  %bucket = getelementptr ptr, ptr @buckets, i64 %place
  ret ptr %bucket
}

; Make a kernel known under its key. Nodes are never freed, so readers need no lock.
define void @publish(ptr %node, i64 %key, ptr %kernel) {
  %bucket = call ptr @bucket(i64 %key)
  %head = load ptr, ptr %bucket
  %with.key = insertvalue %Node zeroinitializer, i64 %key, 0
  %with.next = insertvalue %Node %with.key, ptr %head, 1
  %with.kernel = insertvalue %Node %with.next, ptr %kernel, 2
  store %Node %with.kernel, ptr %node
  store atomic ptr %node, ptr %bucket seq_cst, align 8
  ret void
}

; Close a node for good, unless a call is in it. Its code may then be freed.
define i32 @retire(ptr %node) {
  %calls = getelementptr %Node, ptr %node, i64 0, i32 3
  %outcome = cmpxchg ptr %calls, i64 0, i64 -4611686018427387904 seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  %result = zext i1 %won to i32
  ret i32 %result
}

; An open node with this key, in which a call is now counted, or null.
define internal ptr @open(i64 %key) {
entry:
  %bucket = call ptr @bucket(i64 %key)
  %head = load atomic ptr, ptr %bucket seq_cst, align 8
  br label %walk
walk:
  %node = phi ptr [%head, %entry], [%next, %compare], [%next, %count]
  %ended = icmp eq ptr %node, null
  br i1 %ended, label %done, label %compare
compare:
  %fields = load { i64, ptr }, ptr %node
  %its = extractvalue { i64, ptr } %fields, 0
  %next = extractvalue { i64, ptr } %fields, 1
  %same = icmp eq i64 %its, %key
  br i1 %same, label %count, label %walk
count:
  %calls = getelementptr %Node, ptr %node, i64 0, i32 3
  %before = atomicrmw add ptr %calls, i64 1 seq_cst
  %closed = icmp slt i64 %before, 0
  br i1 %closed, label %walk, label %done
done:
  ret ptr %node
}

; The offsets from here on are those of xla/ffi/api/c_api.h on 64-bit systems.
define internal ptr @field(ptr %base, i64 %offset) {
  %at = getelementptr i8, ptr %base, i64 %offset
  %value = load ptr, ptr %at
  ret ptr %value
}

define internal ptr @data(ptr %list, i64 %place) {
  %at = getelementptr ptr, ptr %list, i64 %place
  %buffer = load ptr, ptr %at
  %data = call ptr @field(ptr %buffer, i64 24)
  ret ptr %data
}

; The `XLA_FFI_Handler` of all kernels. Its arguments are the kernel's payload, the header, the
; number of rows, the inputs and the table. Its results are the outputs, scratch memory and status.
define ptr @handle(ptr %frame) {
entry:
  %error = alloca { i64, ptr, ptr, i32 }
  %extension = call ptr @field(ptr %frame, i64 8)
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %find, label %extended
extended:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %asks = icmp eq i32 %kind, 1
  br i1 %asks, label %describe, label %find
describe:
  %metadata = call ptr @field(ptr %extension, i64 24)
  %version = getelementptr i8, ptr %metadata, i64 24
  store [3 x i32] [i32 $ffi_major, i32 $ffi_minor, i32 0], ptr %version
  ret ptr null
find:
  %arguments = call ptr @field(ptr %frame, i64 72)
  %payload = call ptr @data(ptr %arguments, i64 0)
  %key = load i64, ptr %payload
  %node = call ptr @open(i64 %key)
  %missing = icmp eq ptr %node, null
  br i1 %missing, label %reload, label %found
reload:
  %loaded = call i32 @parajax_load_payload(ptr %payload)
  %worked = icmp eq i32 %loaded, 1
  br i1 %worked, label %find, label %fail
fail:
  %api = call ptr @field(ptr %frame, i64 16)
  %create = call ptr @field(ptr %api, i64 48)
  store { i64, ptr, ptr, i32 } { i64 28, ptr null, ptr @no_code, i32 13 }, ptr %error
  %created = call ptr %create(ptr %error)
  ret ptr %created
found:
  %header = call ptr @data(ptr %arguments, i64 1)
  %rows.at = call ptr @data(ptr %arguments, i64 2)
  %rows.narrow = load i32, ptr %rows.at
  %rows = sext i32 %rows.narrow to i64
  %results = call ptr @field(ptr %frame, i64 112)
  %size.at = getelementptr i8, ptr %frame, i64 96
  %size = load i64, ptr %size.at
  %written = sub i64 %size, 1
  %count = load i64, ptr %header
  %read = sub i64 %count, %written
  %buffers = alloca ptr, i64 %count
  br label %gather
gather:
  %i = phi i64 [0, %found], [%next, %gather]
  %is.read = icmp ult i64 %i, %read
  %as.argument = add i64 %i, 3
  %as.result = sub i64 %i, %read
  %list = select i1 %is.read, ptr %arguments, ptr %results
  %place = select i1 %is.read, i64 %as.argument, i64 %as.result
  %buffer = call ptr @data(ptr %list, i64 %place)
  %to = getelementptr ptr, ptr %buffers, i64 %i
  store ptr %buffer, ptr %to
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %gather, label %compute
compute:
  %kernel = call ptr @field(ptr %node, i64 16)
  %status = call i32 @run(ptr %kernel, ptr %buffers, ptr %header, i64 %rows, ptr null, ptr null)
  %status.at = call ptr @data(ptr %results, i64 %written)
  store i32 %status, ptr %status.at
  %calls = getelementptr %Node, ptr %node, i64 0, i32 3
  atomicrmw sub ptr %calls, i64 1 seq_cst
  ret ptr null
}

declare ptr @parajax_allocate_lock()
declare i32 @parajax_acquire_lock(ptr, i32)
declare void @parajax_release_lock(ptr)
declare i32 @parajax_acquire_lock_timed(ptr, i64, i32)
declare ptr @parajax_release_gil()
declare void @parajax_take_gil(ptr)
declare i32 @parajax_check_signals()
declare i32 @parajax_load_payload(ptr)
