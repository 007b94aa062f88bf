; What jaxlib's LAPACK handlers need of XLA when a kernel calls them. `_lapack.py` fills in the blanks.

@get_threads = global ptr null
@set_threads = global ptr null
@api = global [$slots x ptr] zeroinitializer
@no_message = private constant i8 0

@lock = internal global i32 0
@callers = internal global i64 0
@threads_before = internal global i32 0

; Stands for `XLA_FFI_Error_Create`, and for all that no known handler asks for.
define ptr @refuse(ptr %arguments) {
  ret ptr @no_message
}

define void @get_message(ptr %arguments) {
  %message = getelementptr i8, ptr %arguments, i64 24
  store ptr @no_message, ptr %message
  ret void
}

; The thread pool is the caller's own thread.
define ptr @schedule(ptr %arguments) {
  %task.at = getelementptr i8, ptr %arguments, i64 24
  %data.at = getelementptr i8, ptr %arguments, i64 32
  %task = load ptr, ptr %task.at
  %data = load ptr, ptr %data.at
  call void %task(ptr %data)
  ret ptr null
}

define ptr @count_threads(ptr %arguments) {
  %result.at = getelementptr i8, ptr %arguments, i64 24
  %result = load ptr, ptr %result.at
  store i64 1, ptr %result
  ret ptr null
}

; Keeps the BLAS to one thread for as long as any kernel is in it. Its own threads would compete with
; ours, and its bits would depend on their number.
define internal void @count_callers(i64 %change) {
entry:
  %get = load ptr, ptr @get_threads
  %set = load ptr, ptr @set_threads
  %has_threads = icmp ne ptr %set, null
  br i1 %has_threads, label %wait, label %end
wait:
  %held = atomicrmw xchg ptr @lock, i32 1 acquire
  %is_held = icmp ne i32 %held, 0
  br i1 %is_held, label %wait, label %count
count:
  %old = load i64, ptr @callers
  %new = add i64 %old, %change
  store i64 %new, ptr @callers
  %is_first = icmp eq i64 %old, 0
  br i1 %is_first, label %first, label %later
first:
  %found = call i32 %get()
  store i32 %found, ptr @threads_before
  call void %set(i32 1)
  br label %release
later:
  %is_last = icmp eq i64 %new, 0
  br i1 %is_last, label %last, label %release
last:
  %before = load i32, ptr @threads_before
  call void %set(i32 %before)
  br label %release
release:
  store atomic i32 0, ptr @lock release, align 4
  br label %end
end:
  ret void
}

; For the child of a fork, which has none of the other threads.
define void @forget_callers() {
  store i32 0, ptr @lock
  store i64 0, ptr @callers
  ret void
}

; Gives 1 if the handler has an error.
define i32 @call(ptr %handler, ptr %frame) {
  %api.at = getelementptr i8, ptr %frame, i64 16
  store ptr @api, ptr %api.at
  call void @count_callers(i64 1)
  %error = call ptr %handler(ptr %frame)
  call void @count_callers(i64 -1)
  %failed = icmp ne ptr %error, null
  %status = zext i1 %failed to i32
  ret i32 %status
}
