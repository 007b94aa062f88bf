; The threads that run kernels, and XLA's way to them. _threads.py fills in the dollar signs.
;
; A kernel starts on the caller's thread, and calls `parallel_for` for each map and each large loop,
; also from within a task. The first such fork founds a team, and puts a job on the queue, with a
; vacancy for each helper that it could use. Helpers stay in the team until the function that has
; founded it returns, or until they have had nothing to do for a while. So a later fork is one write
; that all of them watch.
;
; Each member has a rank, and each rank a range of a fork's tasks. That keeps a block of an array in
; one core's cache from step to step. A member that has finished its range takes tasks from the
; others', so nobody waits for a helper that has not begun.
;
; A call has a seat for each of its threads, with scratch memory of its own. The caller has seat 0,
; and a helper must find a free one. So nested teams together have no more threads than the call.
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
; What a kernel's `%thread` points to: its scratch memory and the threads that it may have, which it
; reads, and the call, the seat, the word that it polls if that is not the stop flag, and its team.
%Thread = type { ptr, i64, ptr, i64, ptr, ptr }
; One `parallel_for`: its function, closure and count, its ranks, and the threads for each task.
%Fork = type { ptr, ptr, i64, i64, i64 }
; The number of its latest fork, which is odd while that is written and -1 in the end; that fork; the
; call; the job, or null until it is founded; the number of ranks; the tasks that are not finished,
; and one for the founder; the helpers that are in it or have a vacancy; and its ranks.
%Team = type { i64, %Fork, ptr, ptr, [8 x i64], i64, [15 x i64], i64, [15 x i64], [0 x %Rank] }
; A fork's number times 65536 plus the tasks taken from this range, and whether a helper has the rank.
%Rank = type { i64, i64, [14 x i64] }
; Vacancies left, the team or null if free, threads that have not left, and the founder's lock.
%Job = type { i64, ptr, i64, ptr, [12 x i64] }
; Whether it is asleep, and the lock that it sleeps on.
%Worker = type { i64, ptr, [14 x i64] }
; A kernel that XLA may call: its key, the next in its bucket, its code, and the calls in it.
%Node = type { i64, ptr, ptr, i64 }

; Whatever is written lies 128 bytes apart, since processors fetch cache lines in pairs.
@queue = internal global [$jobs x %Job] zeroinitializer, align 128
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

; Call a kernel or a task with a `%Thread` of its own, and dismiss the team that it has founded.
define internal void @enter(ptr %function, ptr %closure, i64 %number, ptr %call, ptr %scratch,
                            i64 %threads, i64 %seat, ptr %word) {
entry:
  %thread = alloca %Thread
  %lines = add i64 %threads, 3
  %team = alloca %Rank, i64 %lines, align 128
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  store ptr null, ptr %job.at
  %stop = load ptr, ptr %call
  %with.scratch = insertvalue %Thread poison, ptr %scratch, 0
  %with.threads = insertvalue %Thread %with.scratch, i64 %threads, 1
  %with.call = insertvalue %Thread %with.threads, ptr %call, 2
  %with.seat = insertvalue %Thread %with.call, i64 %seat, 3
  %with.word = insertvalue %Thread %with.seat, ptr %word, 4
  %with.team = insertvalue %Thread %with.word, ptr %team, 5
  store %Thread %with.team, ptr %thread
  %plain = icmp eq ptr %word, null
  %polled = select i1 %plain, ptr %stop, ptr %word
  %status = call i32 %function(ptr %polled, ptr %thread, ptr %closure, i64 %number)
  call void @report(ptr %call, i32 %status)
  %job = load ptr, ptr %job.at
  %alone = icmp eq ptr %job, null
  br i1 %alone, label %done, label %dismiss
dismiss:
  store atomic i64 -1, ptr %team release, align 8
  %left = atomicrmw xchg ptr %job, i64 0 seq_cst
  %open = getelementptr %Job, ptr %job, i64 0, i32 2
  atomicrmw sub ptr %open, i64 %left seq_cst
  call void @join(ptr %open, ptr %job, ptr %word)
  %team.at = getelementptr %Job, ptr %job, i64 0, i32 1
  store atomic ptr null, ptr %team.at seq_cst, align 8
  br label %done
done:
  ret void
}

; Run one of a fork's tasks in a seat, unless the call is stopped.
define internal void @perform(ptr %fork, i64 %number, ptr %call, i64 %seat, ptr %word) {
entry:
  %facts = load { ptr, ptr, ptr, i64 }, ptr %call
  %stop = extractvalue { ptr, ptr, ptr, i64 } %facts, 0
  %stopped = load atomic i32, ptr %stop monotonic, align 4
  %running = icmp eq i32 %stopped, 0
  br i1 %running, label %compute, label %drop
compute:
  %first = extractvalue { ptr, ptr, ptr, i64 } %facts, 2
  %step = extractvalue { ptr, ptr, ptr, i64 } %facts, 3
  %bytes = mul i64 %step, %seat
  %scratch = getelementptr i8, ptr %first, i64 %bytes
  %fields = load %Fork, ptr %fork
  %function = extractvalue %Fork %fields, 0
  %closure = extractvalue %Fork %fields, 1
  %threads = extractvalue %Fork %fields, 4
  call void @enter(ptr %function, ptr %closure, i64 %number, ptr %call, ptr %scratch, i64 %threads,
                   i64 %seat, ptr %word)
  ret void
drop:
  call void @report(ptr %call, i32 2)
  ret void
}

; Run tasks of the fork with this number: those of a rank, and then those of the ranks after it.
; A fork that has ended has none left, so whoever takes a task knows that its fork goes on.
define internal void @work(ptr %team, ptr %fork, i64 %number, i64 %rank, i64 %seat, ptr %word) {
entry:
  %fields = load %Fork, ptr %fork
  %count = extractvalue %Fork %fields, 2
  %ranks = extractvalue %Fork %fields, 3
  %call.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %call = load ptr, ptr %call.at
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %job = load ptr, ptr %job.at
  %open = getelementptr %Team, ptr %team, i64 0, i32 5
  %base = shl i64 %number, 16
  br label %range
range:
  %passed = phi i64 [0, %entry], [%following, %onward]
  %sum = add i64 %rank, %passed
  %owner = urem i64 %sum, %ranks
  %low = mul i64 %owner, %count
  %high = add i64 %low, %count
  %first = udiv i64 %low, %ranks
  %end = udiv i64 %high, %ranks
  %cursor = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %owner
  br label %look
look:
  %finished = phi i64 [0, %range], [%finished, %take], [%more, %compute]
  %seen = load atomic i64, ptr %cursor acquire, align 8
  %current = call i64 @llvm.smax.i64(i64 %seen, i64 %base)
  %taken = sub i64 %current, %base
  %task = add i64 %first, %taken
  %left = icmp slt i64 %task, %end
  br i1 %left, label %take, label %count.them
take:
  %next = add i64 %current, 1
  %outcome = cmpxchg ptr %cursor, i64 %seen, i64 %next seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %compute, label %look
compute:
  call void @perform(ptr %fork, i64 %task, ptr %call, i64 %seat, ptr %word)
  %more = add i64 %finished, 1
  br label %look
count.them:
  %none = icmp eq i64 %finished, 0
  br i1 %none, label %onward, label %tell
tell:
  call void @close(ptr %open, i64 %finished, ptr %job)
  br label %onward
onward:
  %following = add i64 %passed, 1
  %others = icmp ult i64 %following, %ranks
  %latest = load atomic i64, ptr %team monotonic, align 8
  %same = icmp eq i64 %latest, %number
  %both = and i1 %others, %same
  br i1 %both, label %range, label %done
done:
  ret void
}

; Count down what a job's founder waits for, and wake it if it has gone to sleep over that.
define internal void @close(ptr %open, i64 %count, ptr %job) {
entry:
  %before = atomicrmw sub ptr %open, i64 %count seq_cst
  %last = icmp eq i64 %before, %count
  br i1 %last, label %rouse, label %done
rouse:
  %lock.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %lock = load ptr, ptr %lock.at
  call void @parajax_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

; A helper's time in a team, if it finds a free seat. It takes the lowest rank that is free.
define internal void @assist(ptr %team) {
entry:
  %fork = alloca %Fork
  %call.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %call = load ptr, ptr %call.at
  %facts = load { ptr, ptr, ptr, i64, i64 }, ptr %call
  %seats = extractvalue { ptr, ptr, ptr, i64, i64 } %facts, 1
  %threads = extractvalue { ptr, ptr, ptr, i64, i64 } %facts, 4
  br label %try
try:
  %seat = phi i64 [1, %entry], [%next.seat, %taken]
  %flag = getelementptr i8, ptr %seats, i64 %seat
  %was.taken = atomicrmw xchg ptr %flag, i8 1 seq_cst
  %seated = icmp eq i8 %was.taken, 0
  br i1 %seated, label %enlist, label %taken
taken:
  %next.seat = add i64 %seat, 1
  %more = icmp ult i64 %next.seat, %threads
  br i1 %more, label %try, label %done
enlist:
  ; Others may leave behind it and come back before it, so a search can miss each free rank.
  %rank = phi i64 [1, %try], [%next.rank, %held]
  %holder = getelementptr %Team, ptr %team, i64 0, i32 9, i64 %rank, i32 1
  %was.held = atomicrmw xchg ptr %holder, i64 1 seq_cst
  %ranked = icmp eq i64 %was.held, 0
  br i1 %ranked, label %watch, label %held
held:
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 4, i64 0
  %size = load i64, ptr %size.at
  %next.rank = add i64 %rank, 1
  %higher = icmp ult i64 %next.rank, %size
  br i1 %higher, label %enlist, label %rise
watch:
  %last = phi i64 [0, %enlist], [%last, %spin], [%number, %help]
  %spins = phi i64 [0, %enlist], [%spun, %spin], [0, %help]
  %number = load atomic i64, ptr %team acquire, align 8
  %known = icmp eq i64 %number, %last
  br i1 %known, label %spin, label %news
news:
  %ended = icmp slt i64 %number, 0
  br i1 %ended, label %leave, label %read
read:
  %fork.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %fields = load volatile %Fork, ptr %fork.at
  fence acquire
  %again = load atomic i64, ptr %team monotonic, align 8
  %even = and i64 %again, -2
  %whole = icmp eq i64 %even, %number
  %steady = icmp eq i64 %again, %number
  %ranks = extractvalue %Fork %fields, 3
  %needed = icmp slt i64 %rank, %ranks
  %valid = and i1 %whole, %steady
  %wanted = and i1 %valid, %needed
  br i1 %wanted, label %help, label %spin
help:
  store %Fork %fields, ptr %fork
  call void @work(ptr %team, ptr %fork, i64 %number, i64 %rank, i64 %seat, ptr null)
  br label %watch
spin:
  $pause
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $team_spins
  br i1 %patient, label %watch, label %leave
leave:
  store atomic i64 0, ptr %holder seq_cst, align 8
  br label %rise
rise:
  store atomic i8 0, ptr %flag seq_cst, align 1
  br label %done
done:
  %invited = getelementptr %Team, ptr %team, i64 0, i32 7
  atomicrmw sub ptr %invited, i64 1 seq_cst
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
  %more = icmp ult i64 %next, $jobs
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
  %team.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %team = load ptr, ptr %team.at
  call void @assist(ptr %team)
  %open = getelementptr %Job, ptr %job, i64 0, i32 2
  call void @close(ptr %open, i64 1, ptr %job)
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
  call void @enter(ptr %kernel, ptr %buffers, i64 %rows, ptr %call, ptr %own, i64 %threads, i64 0,
                   ptr %word)
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %status = load i32, ptr %status.at
  ret i32 %status
}

; The job of a thread's team, which is founded now if need be. It is null if the queue is full.
define internal ptr @found(ptr %team, ptr %call, i64 %size) {
entry:
  %job.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %old = load ptr, ptr %job.at
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %claim, label %done
claim:
  %i = phi i64 [0, %entry], [%next, %taken]
  %job = getelementptr %Job, ptr @queue, i64 %i
  %team.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %outcome = cmpxchg ptr %team.at, ptr null, ptr %team seq_cst seq_cst
  %won = extractvalue { ptr, i1 } %outcome, 1
  br i1 %won, label %start, label %taken
taken:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, $jobs
  br i1 %more, label %claim, label %done
start:
  %lines = add i64 %size, 3
  %bytes = mul i64 %lines, 128
  call void @llvm.memset.p0.i64(ptr %team, i8 0, i64 %bytes, i1 false)
  %call.at = getelementptr %Team, ptr %team, i64 0, i32 2
  store ptr %call, ptr %call.at
  store ptr %job, ptr %job.at
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 4, i64 0
  store i64 %size, ptr %size.at
  %open = getelementptr %Job, ptr %job, i64 0, i32 2
  store atomic i64 1, ptr %open monotonic, align 8
  ret ptr %job
done:
  ret ptr %old
}

; Call `function` with each number below `count`, on any of a thread's threads. Gives the status.
; If there are fewer tasks than threads, each task may have several.
define i32 @parallel_for(ptr %thread, ptr %function, ptr %closure, i64 %count) {
entry:
  %fork = alloca %Fork
  %fields = load %Thread, ptr %thread
  %threads = extractvalue %Thread %fields, 1
  %call = extractvalue %Thread %fields, 2
  %seat = extractvalue %Thread %fields, 3
  %word = extractvalue %Thread %fields, 4
  %team = extractvalue %Thread %fields, 5
  %some = call i64 @llvm.smax.i64(i64 %count, i64 1)
  %ranks = call i64 @llvm.smin.i64(i64 %some, i64 %threads)
  %each = udiv i64 %threads, %ranks
  %with.function = insertvalue %Fork poison, ptr %function, 0
  %with.closure = insertvalue %Fork %with.function, ptr %closure, 1
  %with.count = insertvalue %Fork %with.closure, i64 %count, 2
  %with.ranks = insertvalue %Fork %with.count, i64 %ranks, 3
  %whole = insertvalue %Fork %with.ranks, i64 %each, 4
  store %Fork %whole, ptr %fork
  %single = icmp eq i64 %ranks, 1
  br i1 %single, label %alone, label %gather
gather:
  %job = call ptr @found(ptr %team, ptr %call, i64 %threads)
  %full = icmp eq ptr %job, null
  br i1 %full, label %alone, label %publish
alone:
  %task = phi i64 [0, %entry], [0, %gather], [%next, %compute]
  %left = icmp slt i64 %task, %count
  br i1 %left, label %compute, label %done
compute:
  call void @perform(ptr %fork, i64 %task, ptr %call, i64 %seat, ptr %word)
  %next = add i64 %task, 1
  br label %alone
publish:
  %open = getelementptr %Team, ptr %team, i64 0, i32 5
  %awaited = add i64 %count, 1
  store atomic i64 %awaited, ptr %open monotonic, align 8
  %last = load atomic i64, ptr %team monotonic, align 8
  %odd = add i64 %last, 1
  %number = add i64 %last, 2
  store atomic i64 %odd, ptr %team monotonic, align 8
  fence release
  %fork.at = getelementptr %Team, ptr %team, i64 0, i32 1
  store volatile %Fork %whole, ptr %fork.at
  store atomic i64 %number, ptr %team release, align 8
  %invited.at = getelementptr %Team, ptr %team, i64 0, i32 7
  %invited = load atomic i64, ptr %invited.at monotonic, align 8
  %helpers = sub i64 %ranks, 1
  %missing = sub i64 %helpers, %invited
  %enough = icmp slt i64 %missing, 1
  br i1 %enough, label %share, label %invite
invite:
  atomicrmw add ptr %invited.at, i64 %missing seq_cst
  %present = getelementptr %Job, ptr %job, i64 0, i32 2
  atomicrmw add ptr %present, i64 %missing seq_cst
  atomicrmw add ptr %job, i64 %missing seq_cst
  call void @wake()
  call void @wake()
  br label %share
share:
  call void @work(ptr %team, ptr %fork, i64 %number, i64 0, i64 %seat, ptr %word)
  call void @join(ptr %open, ptr %job, ptr %word)
  br label %done
done:
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 5
  %status = load atomic i32, ptr %status.at seq_cst, align 4
  ret i32 %status
}

; Wait until others have counted `open.at` down. The founder counts as open until it goes to sleep.
define internal void @join(ptr %open.at, ptr %job, ptr %word) {
entry:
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
  %patient = icmp ult i64 %spun, $team_spins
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
  %queued = mul i64 $jobs, 128
  call void @llvm.memset.p0.i64(ptr @queue, i8 0, i64 %queued, i1 false)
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
