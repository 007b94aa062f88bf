; The threads that run kernels, and XLA's way to them. _threads.py fills in the dollar signs.
;
; A call that wants helpers posts tickets on the board, one for each. A ticket is the number of a
; slot, which has scratch memory and partial sums of its own. The caller takes slot 0, then any
; ticket that is left, so it never waits for a helper that has not begun.
;
; A call's `header` is i64s: its number of buffers, its number of slots, whether each slot has fixed
; stripes, and for each buffer the bytes from one slot's part to the next. Its `range` is i32s: the
; first row, the stride, the stripe, the end, and the first row's number in the batch.
;
; A kernel polls a word, and calls `attend` if that is set. For most threads it is the call's stop
; flag. Python's main thread polls `@attention` instead, which a timer sets ten times a second, and
; then runs the signal handlers that are due, in the middle of its kernel.

; The kernel, buffers, header, range, cursor, stop flag and status.
%Call = type { ptr, ptr, ptr, ptr, ptr, ptr, i32 }
; Tickets left, the call or null if free, slots not finished, and the lock that the caller sleeps on.
%Post = type { i64, ptr, i64, ptr, [12 x i64] }
; Whether it is asleep, and the lock that it sleeps on.
%Worker = type { i64, ptr, [14 x i64] }
; A kernel that XLA may call: its key, the next in its bucket, its code, and the calls in it.
%Node = type { i64, ptr, ptr, i64 }

; Whatever is written lies 128 bytes apart, since processors fetch cache lines in pairs.
@board = internal global [16 x %Post] zeroinitializer, align 128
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

; Compute stripes in one slot until none is left. The kernel polls `word`, or else the stop flag.
define internal void @work(ptr %call, i64 %slot, ptr %word) {
entry:
  %fields = load { ptr, ptr, ptr, ptr, ptr, ptr }, ptr %call
  %kernel = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 0
  %buffers = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 1
  %header = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 2
  %range = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 3
  %shared = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 4
  %stop = extractvalue { ptr, ptr, ptr, ptr, ptr, ptr } %fields, 5
  %sizes = load [3 x i64], ptr %header
  %count = extractvalue [3 x i64] %sizes, 0
  %slots = extractvalue [3 x i64] %sizes, 1
  %fixed.wide = extractvalue [3 x i64] %sizes, 2
  %fixed = icmp ne i64 %fixed.wide, 0
  %steps = getelementptr i64, ptr %header, i64 3
  %private = alloca i64
  %own = alloca ptr, i64 %count
  br label %shift
shift:
  %i = phi i64 [0, %entry], [%next, %shift]
  %from = getelementptr ptr, ptr %buffers, i64 %i
  %buffer = load ptr, ptr %from
  %step.at = getelementptr i64, ptr %steps, i64 %i
  %step = load i64, ptr %step.at
  %bytes = mul i64 %step, %slot
  %part = getelementptr i8, ptr %buffer, i64 %bytes
  %to = getelementptr ptr, ptr %own, i64 %i
  store ptr %part, ptr %to
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %shift, label %compute
compute:
  %narrow = load <5 x i32>, ptr %range, align 4
  %limits = sext <5 x i32> %narrow to <5 x i64>
  %first = extractelement <5 x i64> %limits, i32 0
  %stride = extractelement <5 x i64> %limits, i32 1
  %stripe = extractelement <5 x i64> %limits, i32 2
  %end = extractelement <5 x i64> %limits, i32 3
  %offset = extractelement <5 x i64> %limits, i32 4
  %ahead = mul i64 %slot, %stride
  %start = add i64 %first, %ahead
  store i64 %start, ptr %private
  %round = mul i64 %slots, %stride
  %cursor = select i1 %fixed, ptr %private, ptr %shared
  %leap = select i1 %fixed, i64 %round, i64 %stride
  %packed = icmp eq i64 %slots, 1
  %plain = icmp eq ptr %word, null
  %polled = select i1 %plain, ptr %stop, ptr %word
  %status = call i32 %kernel(ptr %own, ptr %cursor, ptr %polled, i64 %leap, i64 %stripe, i64 %end,
                             i64 %offset, i1 %packed)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %done, label %failed
failed:
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 6
  atomicrmw or ptr %status.at, i32 %status seq_cst
  store atomic i32 1, ptr %stop monotonic, align 4
  br label %done
done:
  ret void
}

; A ticket, or 0 if the post has none left.
define internal i64 @take(ptr %post) {
entry:
  br label %try
try:
  %left = load atomic i64, ptr %post seq_cst, align 8
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %swap
swap:
  %fewer = sub i64 %left, 1
  %outcome = cmpxchg ptr %post, i64 %left, i64 %fewer seq_cst seq_cst
  %won = extractvalue { i64, i1 } %outcome, 1
  br i1 %won, label %done, label %try
done:
  ret i64 %left
}

; All tickets on the board, and a post that has some.
define internal { i64, ptr } @survey() {
entry:
  br label %look
look:
  %i = phi i64 [0, %entry], [%next, %look]
  %before = phi i64 [0, %entry], [%total, %look]
  %earlier = phi ptr [null, %entry], [%found, %look]
  %post = getelementptr %Post, ptr @board, i64 %i
  %left = load atomic i64, ptr %post seq_cst, align 8
  %total = add i64 %before, %left
  %any = icmp ne i64 %left, 0
  %found = select i1 %any, ptr %post, ptr %earlier
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %look, label %done
done:
  %half = insertvalue { i64, ptr } poison, i64 %total, 0
  %both = insertvalue { i64, ptr } %half, ptr %found, 1
  ret { i64, ptr } %both
}

; Wake one worker, if there are more tickets than workers that are looking for one.
define internal void @wake() {
entry:
  %survey = call { i64, ptr } @survey()
  %tickets = extractvalue { i64, ptr } %survey, 0
  %looking = load atomic i64, ptr @looking seq_cst, align 8
  %count = load atomic i64, ptr @started seq_cst, align 8
  %short = icmp sgt i64 %tickets, %looking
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

; A worker's life. Whoever gets a ticket wakes two more, so 64 are up after six rounds.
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
  %post = extractvalue { i64, ptr } %survey, 1
  %empty = icmp eq ptr %post, null
  br i1 %empty, label %spin, label %try
try:
  %slot = call i64 @take(ptr %post)
  %lost = icmp eq i64 %slot, 0
  br i1 %lost, label %spin, label %help
spin:
  $pause
  %spun = add i64 %spins, 1
  %patient = icmp ult i64 %spun, $spins
  br i1 %patient, label %look, label %tire
tire:
  ; A ticket that was posted meanwhile has woken nobody, since this worker was still looking.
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
  %call.at = getelementptr %Post, ptr %post, i64 0, i32 1
  %call = load ptr, ptr %call.at
  call void @work(ptr %call, i64 %slot, ptr null)
  %open.at = getelementptr %Post, ptr %post, i64 0, i32 2
  %open = atomicrmw sub ptr %open.at, i64 1 seq_cst
  %last = icmp eq i64 %open, 1
  br i1 %last, label %rouse, label %idle
rouse:
  %callers.at = getelementptr %Post, ptr %post, i64 0, i32 3
  %callers = load ptr, ptr %callers.at
  call void @parajax_release_lock(ptr %callers)
  br label %idle
}

; Run all slots of a call. Bit 0 of the result means a row's error, and bit 1 that it was stopped.
define i32 @run(ptr %kernel, ptr %buffers, ptr %header, ptr %range, ptr %flag, ptr %word) {
entry:
  %call = alloca %Call, align 128
  %cursor = alloca [16 x i64], align 128
  %private = alloca [32 x i32], align 128
  store i32 0, ptr %private
  %unwatched = icmp eq ptr %flag, null
  %stop = select i1 %unwatched, ptr %private, ptr %flag
  %first.narrow = load i32, ptr %range
  %first = sext i32 %first.narrow to i64
  store i64 %first, ptr %cursor
  %with.kernel = insertvalue %Call zeroinitializer, ptr %kernel, 0
  %with.buffers = insertvalue %Call %with.kernel, ptr %buffers, 1
  %with.header = insertvalue %Call %with.buffers, ptr %header, 2
  %with.range = insertvalue %Call %with.header, ptr %range, 3
  %with.cursor = insertvalue %Call %with.range, ptr %cursor, 4
  %with.stop = insertvalue %Call %with.cursor, ptr %stop, 5
  store %Call %with.stop, ptr %call
  %sizes = load [3 x i64], ptr %header
  %slots = extractvalue [3 x i64] %sizes, 1
  %fixed.wide = extractvalue [3 x i64] %sizes, 2
  %fixed = icmp ne i64 %fixed.wide, 0
  %helpers = sub i64 %slots, 1
  %single = icmp eq i64 %helpers, 0
  br i1 %single, label %alone, label %claim
claim:
  %i = phi i64 [0, %entry], [%next, %taken]
  %post = getelementptr %Post, ptr @board, i64 %i
  %call.at = getelementptr %Post, ptr %post, i64 0, i32 1
  %outcome = cmpxchg ptr %call.at, ptr null, ptr %call seq_cst seq_cst
  %won = extractvalue { ptr, i1 } %outcome, 1
  br i1 %won, label %offer, label %taken
taken:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, 16
  br i1 %more, label %claim, label %alone
alone:
  %each = phi i64 [0, %entry], [0, %taken], [%following, %alone]
  call void @work(ptr %call, i64 %each, ptr %word)
  %following = add i64 %each, 1
  %further = icmp ult i64 %following, %slots
  br i1 %further, label %alone, label %done
offer:
  %open.at = getelementptr %Post, ptr %post, i64 0, i32 2
  store atomic i64 %slots, ptr %open.at monotonic, align 8
  store atomic i64 %helpers, ptr %post seq_cst, align 8
  call void @wake()
  call void @wake()
  call void @work(ptr %call, i64 0, ptr %word)
  br label %reclaim
reclaim:
  %slot = call i64 @take(ptr %post)
  %none = icmp eq i64 %slot, 0
  br i1 %none, label %wait, label %cancel
cancel:
  atomicrmw sub ptr %open.at, i64 1 seq_cst
  br i1 %fixed, label %substitute, label %reclaim
substitute:
  call void @work(ptr %call, i64 %slot, ptr %word)
  br label %reclaim
wait:
  call void @join(ptr %post, ptr %word)
  store atomic ptr null, ptr %call.at seq_cst, align 8
  br label %done
done:
  %status.at = getelementptr %Call, ptr %call, i64 0, i32 6
  %status = load i32, ptr %status.at
  ret i32 %status
}

; Wait for the helpers. The caller's own slot counts as open until it goes to sleep.
define internal void @join(ptr %post, ptr %word) {
entry:
  %open.at = getelementptr %Post, ptr %post, i64 0, i32 2
  %lock.at = getelementptr %Post, ptr %post, i64 0, i32 3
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
  call void @llvm.memset.p0.i64(ptr @board, i8 0, i64 2048, i1 false)
  %bytes = mul i64 $most_workers, 128
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 %bytes, i1 false)
  store i64 0, ptr @started
  store i64 0, ptr @looking
  store %Worker zeroinitializer, ptr @timer
  ret void
}

; `run` for the main thread, which comes with the GIL, and leaves with a handler's exception, if any.
define i32 @run_on_main(ptr %kernel, ptr %buffers, ptr %header, ptr %range) {
  %flag = alloca [32 x i32], align 128
  store i32 0, ptr %flag
  store atomic i32 0, ptr @attention monotonic, align 4
  %outer = atomicrmw xchg ptr @watched, ptr %flag seq_cst
  call void @wake_timer()
  %state = call ptr @parajax_release_gil()
  store ptr %state, ptr @main_state
  %status = call i32 @run(ptr %kernel, ptr %buffers, ptr %header, ptr %range, ptr %flag,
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

; The `XLA_FFI_Handler` of all kernels. Its arguments are the kernel's payload, the header, the range,
; the inputs and the table. Its results are the outputs, the scratch memory and the status.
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
  %range = call ptr @data(ptr %arguments, i64 2)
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
  %status = call i32 @run(ptr %kernel, ptr %buffers, ptr %header, ptr %range, ptr null, ptr null)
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
