; The native runtime: it runs a program's steps, sharing each step's chunks among threads.

; A step's four lists of calls each end at a null kernel.
%Call = type { ptr, ptr }                                  ; kernel, args
%Step = type { i64, i64, i64, ptr, ptr, ptr, ptr }         ; rows, tile, chunks, begin, body, ragged, end
%Job = type { ptr, ptr, ptr, i64, i64, [7 x i64], i64, [7 x i64] } ; step, arrays, scratch, its stride, helpers, padding, chunks taken, padding
%Pool = type { i64, ptr, ptr, ptr, ptr }                   ; busy, workers, acquire, release, yield
%Worker = type { i64, ptr, ptr, i64, ptr, i64, [10 x i64] } ; state, job, lock, index, pool, asleep, padding
; A worker's state is 0 (idle), 1 (offered a job) or 2 (working). Whoever clears `asleep` for it must release its lock.
; The caller is thread 0, and worker i is thread i + 1.

define internal void @run_calls(ptr %calls, ptr %arrays, ptr %scratch, i64 %first, i64 %count) #0 {
entry:
  br label %next
next:
  %call = phi ptr [%calls, %entry], [%following, %run]
  %kernel = load ptr, ptr %call
  %finished = icmp eq ptr %kernel, null
  br i1 %finished, label %done, label %run
run:
  %args.at = getelementptr %Call, ptr %call, i64 0, i32 1
  %args = load ptr, ptr %args.at
  call void %kernel(ptr %args, ptr %arrays, ptr %scratch, i64 %first, i64 %count)
  %following = getelementptr %Call, ptr %call, i64 1
  br label %next
done:
  ret void
}

; Take chunks until none is left. Odd threads start from the back, so that from one step to the next
; a thread tends to get the rows that are in its cache. The counter holds a count for each end.
define internal void @work(ptr %job.at, i64 %thread) #0 {
entry:
  %step.at = load ptr, ptr %job.at
  %arrays.at = getelementptr %Job, ptr %job.at, i64 0, i32 1
  %arrays = load ptr, ptr %arrays.at
  %base.at = getelementptr %Job, ptr %job.at, i64 0, i32 2
  %base = load ptr, ptr %base.at
  %stride.at = getelementptr %Job, ptr %job.at, i64 0, i32 3
  %stride = load i64, ptr %stride.at
  %counter = getelementptr %Job, ptr %job.at, i64 0, i32 6
  %offset = mul i64 %stride, %thread
  %scratch = getelementptr i8, ptr %base, i64 %offset
  %step = load %Step, ptr %step.at
  %rows = extractvalue %Step %step, 0
  %tile = extractvalue %Step %step, 1
  %chunks = extractvalue %Step %step, 2
  %begin = extractvalue %Step %step, 3
  %body = extractvalue %Step %step, 4
  %ragged = extractvalue %Step %step, 5
  %end = extractvalue %Step %step, 6
  %last.row = sub i64 %rows, 1
  %last.tile = udiv i64 %last.row, %tile
  %tiles = add i64 %last.tile, 1
  %backward = trunc i64 %thread to i1
  %increment = select i1 %backward, i64 4294967296, i64 1
  %last.chunk = sub i64 %chunks, 1
  br label %take
take:
  %counts = atomicrmw add ptr %counter, i64 %increment monotonic
  %from.front = and i64 %counts, 4294967295
  %from.back = lshr i64 %counts, 32
  %taken = add i64 %from.front, %from.back
  %at.back = sub i64 %last.chunk, %from.back
  %chunk = select i1 %backward, i64 %at.back, i64 %from.front
  %any = icmp slt i64 %taken, %chunks
  br i1 %any, label %start, label %done
start:
  %low.scaled = mul i64 %chunk, %tiles
  %low = udiv i64 %low.scaled, %chunks
  %high.scaled = add i64 %low.scaled, %tiles
  %high = udiv i64 %high.scaled, %chunks
  call void @run_calls(ptr %begin, ptr %arrays, ptr %scratch, i64 %chunk, i64 0)
  br label %one.tile
one.tile:
  %index = phi i64 [%low, %start], [%index.next, %one.tile]
  %first = mul i64 %index, %tile
  %left = sub i64 %rows, %first
  %short = icmp slt i64 %left, %tile
  %count = select i1 %short, i64 %left, i64 %tile
  %calls = select i1 %short, ptr %ragged, ptr %body
  call void @run_calls(ptr %calls, ptr %arrays, ptr %scratch, i64 %first, i64 %count)
  %index.next = add i64 %index, 1
  %more = icmp slt i64 %index.next, %high
  br i1 %more, label %one.tile, label %finish
finish:
  call void @run_calls(ptr %end, ptr %arrays, ptr %scratch, i64 %chunk, i64 0)
  br label %take
done:
  ret void
}

; Look at most `most` times for a worker to leave the state `old`. Return whether it did.
define internal i1 @watch(ptr %state.at, i64 %old, i64 %most) #0 {
entry:
  br label %look
look:
  %looks = phi i64 [0, %entry], [%looks.next, %again]
  %state = load atomic i64, ptr %state.at monotonic, align 8
  %same = icmp eq i64 %state, %old
  br i1 %same, label %again, label %done
again:
  ; PAUSE
  %looks.next = add i64 %looks, 1
  %patient = icmp slt i64 %looks.next, %most
  br i1 %patient, label %look, label %done
done:
  %left = phi i1 [true, %look], [false, %again]
  ret i1 %left
}

; Wake the four threads that `thread` answers for. A system call for each of a hundred would take longer than a step.
define internal void @wake_children(ptr %pool, i64 %thread, i64 %helpers) #0 {
entry:
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %workers = load ptr, ptr %workers.at
  %first = mul i64 %thread, 4
  %fifth = add i64 %first, 4
  %fewer = icmp slt i64 %helpers, %fifth
  %end = select i1 %fewer, i64 %helpers, i64 %fifth
  br label %next
next:
  %i = phi i64 [%first, %entry], [%i.next, %look], [%i.next, %clear], [%i.next, %wake]
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i, %end
  br i1 %more, label %look, label %done
look:
  %asleep.at = getelementptr %Worker, ptr %workers, i64 %i, i32 5
  %seen = load atomic i64, ptr %asleep.at seq_cst, align 8
  %asleep = icmp ne i64 %seen, 0
  br i1 %asleep, label %clear, label %next
clear:
  %was = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %ours = icmp ne i64 %was, 0
  br i1 %ours, label %wake, label %next
wake:
  %lock.at = getelementptr %Worker, ptr %workers, i64 %i, i32 2
  %lock = load ptr, ptr %lock.at
  %release.at = getelementptr %Pool, ptr %pool, i64 0, i32 3
  %release = load ptr, ptr %release.at
  call void %release(ptr %lock)
  br label %next
done:
  ret void
}

; The life of a worker thread. After a short while with nothing to do, it sleeps.
define void @SELF_serve(ptr %worker) #0 {
entry:
  %job.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  %lock.at = getelementptr %Worker, ptr %worker, i64 0, i32 2
  %lock = load ptr, ptr %lock.at
  %index.at = getelementptr %Worker, ptr %worker, i64 0, i32 3
  %index = load i64, ptr %index.at
  %pool.at = getelementptr %Worker, ptr %worker, i64 0, i32 4
  %pool = load ptr, ptr %pool.at
  br label %idle
idle:
  %claim = cmpxchg ptr %worker, i64 1, i64 2 seq_cst seq_cst
  %claimed = extractvalue { i64, i1 } %claim, 1
  br i1 %claimed, label %work, label %wait
work:
  %job = load ptr, ptr %job.at
  %helpers.at = getelementptr %Job, ptr %job, i64 0, i32 4
  %helpers = load i64, ptr %helpers.at
  call void @wake_children(ptr %pool, i64 %index, i64 %helpers)
  call void @work(ptr %job, i64 %index)
  store atomic i64 0, ptr %worker seq_cst, align 8
  br label %idle
wait:
  %offered = call i1 @watch(ptr %worker, i64 0, i64 12000)
  br i1 %offered, label %idle, label %tired
tired:
  %asleep.at = getelementptr %Worker, ptr %worker, i64 0, i32 5
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %state = load atomic i64, ptr %worker seq_cst, align 8
  %nothing = icmp eq i64 %state, 0
  br i1 %nothing, label %sleep, label %late
late:
  %was = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %released = icmp eq i64 %was, 0
  br i1 %released, label %sleep, label %idle
sleep:
  %acquire.at = getelementptr %Pool, ptr %pool, i64 0, i32 2
  %acquire = load ptr, ptr %acquire.at
  call i32 %acquire(ptr %lock, i32 1)
  br label %idle
}

; Offer a job to `helpers` workers, work on it, and wait for those that took it up.
define internal void @share(ptr %pool, ptr %job, i64 %helpers, ptr %poll, ptr %arrays) #0 {
entry:
  %workers.at = getelementptr %Pool, ptr %pool, i64 0, i32 1
  %workers = load ptr, ptr %workers.at
  %helpers.at = getelementptr %Job, ptr %job, i64 0, i32 4
  store i64 %helpers, ptr %helpers.at
  br label %offer
offer:
  ; Children come before their parents. Plain stores overlap, where exchanges would each wait for a cache line.
  %left = phi i64 [%helpers, %entry], [%i, %offer]
  %i = sub i64 %left, 1
  %worker = getelementptr %Worker, ptr %workers, i64 %i
  %job.at = getelementptr %Worker, ptr %worker, i64 0, i32 1
  store ptr %job, ptr %job.at
  store atomic i64 1, ptr %worker release, align 8
  %more = icmp sgt i64 %i, 0
  br i1 %more, label %offer, label %work
work:
  fence seq_cst
  call void @wake_children(ptr %pool, i64 0, i64 %helpers)
  call void @work(ptr %job, i64 0)
  br label %withdraw
withdraw:
  ; An offer that is still open is taken back, so a slow waker holds nobody up.
  %j = phi i64 [0, %work], [%j, %wait], [%j, %yield], [%j, %signals], [%j.next, %joined]
  %helper = getelementptr %Worker, ptr %workers, i64 %j
  %seen = load atomic i64, ptr %helper acquire, align 8
  %idle = icmp eq i64 %seen, 0
  br i1 %idle, label %joined, label %busy
busy:
  %undo = cmpxchg ptr %helper, i64 1, i64 0 seq_cst seq_cst
  %state = extractvalue { i64, i1 } %undo, 0
  %working = icmp eq i64 %state, 2
  br i1 %working, label %wait, label %joined
wait:
  ; On a busy machine, giving way costs a whole time slice, so it comes only after a long wait.
  %finished = call i1 @watch(ptr %helper, i64 2, i64 30000)
  br i1 %finished, label %withdraw, label %yield
yield:
  %yield.at = getelementptr %Pool, ptr %pool, i64 0, i32 4
  %yield.fn = load ptr, ptr %yield.at
  call i32 %yield.fn()
  %bounded = icmp eq ptr %poll, null
  br i1 %bounded, label %withdraw, label %signals
signals:
  call void %poll(ptr null, ptr %arrays, ptr null, i64 0, i64 0)
  br label %withdraw
joined:
  %j.next = add i64 %j, 1
  %others = icmp slt i64 %j.next, %helpers
  br i1 %others, label %withdraw, label %done
done:
  ret void
}

; Run a program. `plan` holds: the steps, their number, the scratch, its stride, the number of threads, the pool,
; and if it has loops, the kernel that looks for a signal.
define void @SELF(ptr %plan.at, ptr %arrays) #0 {
entry:
  %job = alloca %Job
  %plan = load { ptr, i64, ptr, i64, i64, ptr }, ptr %plan.at
  %steps = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 0
  %count = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 1
  %scratch = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 2
  %stride = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 3
  %threads = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 4
  %pool = extractvalue { ptr, i64, ptr, i64, i64, ptr } %plan, 5
  %poll.at = getelementptr ptr, ptr %plan.at, i64 6
  %poll = load ptr, ptr %poll.at
  %arrays.at = getelementptr %Job, ptr %job, i64 0, i32 1
  store ptr %arrays, ptr %arrays.at
  %scratch.at = getelementptr %Job, ptr %job, i64 0, i32 2
  store ptr %scratch, ptr %scratch.at
  %stride.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store i64 %stride, ptr %stride.at
  %counter = getelementptr %Job, ptr %job, i64 0, i32 6
  br label %next
next:
  %index = phi i64 [0, %entry], [%index.next, %direct], [%index.next, %together], [%index.next, %alone]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %prepare, label %done
prepare:
  %index.next = add i64 %index, 1
  %step = getelementptr %Step, ptr %steps, i64 %index
  store ptr %step, ptr %job
  store i64 0, ptr %counter
  %chunks.at = getelementptr %Step, ptr %step, i64 0, i32 2
  %chunks = load i64, ptr %chunks.at
  %rows = load i64, ptr %step
  %tile.at = getelementptr %Step, ptr %step, i64 0, i32 1
  %tile = load i64, ptr %tile.at
  %one.tile = icmp sle i64 %rows, %tile
  br i1 %one.tile, label %direct, label %divide
direct:
  ; A loop's body has many small steps, and dividing each into chunks would take most of its time.
  %record = load %Step, ptr %step
  %begin = extractvalue %Step %record, 3
  %body = extractvalue %Step %record, 4
  %ragged = extractvalue %Step %record, 5
  %end = extractvalue %Step %record, 6
  %short = icmp slt i64 %rows, %tile
  %calls = select i1 %short, ptr %ragged, ptr %body
  call void @run_calls(ptr %begin, ptr %arrays, ptr %scratch, i64 0, i64 0)
  call void @run_calls(ptr %calls, ptr %arrays, ptr %scratch, i64 0, i64 %rows)
  call void @run_calls(ptr %end, ptr %arrays, ptr %scratch, i64 0, i64 0)
  br label %next
divide:
  %fewer = icmp slt i64 %chunks, %threads
  %useful = select i1 %fewer, i64 %chunks, i64 %threads
  %helpers = sub i64 %useful, 1
  %parallel = icmp sgt i64 %helpers, 0
  br i1 %parallel, label %claim, label %alone
claim:
  ; While another Python thread has the workers, this one does all the chunks itself.
  %attempt = cmpxchg ptr %pool, i64 0, i64 1 seq_cst seq_cst
  %claimed = extractvalue { i64, i1 } %attempt, 1
  br i1 %claimed, label %together, label %alone
together:
  call void @share(ptr %pool, ptr %job, i64 %helpers, ptr %poll, ptr %arrays)
  store atomic i64 0, ptr %pool seq_cst, align 8
  br label %next
alone:
  call void @work(ptr %job, i64 0)
  br label %next
done:
  ret void
}
