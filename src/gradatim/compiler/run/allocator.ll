; NumPy's four allocation functions, on a list of freed blocks. NumPy calls them with the GIL held.

; A header lies just before each block's data. The idle blocks form a ring with the cache's own header.
%Header = type { ptr, ptr, i64, ptr }                      ; older, newer, size, the start of the allocation
%Allocator = type { ptr, ptr, ptr, ptr, ptr }              ; context, malloc, calloc, realloc, free
%Cache = type { %Header, i64, i64, ptr, ptr, ptr }         ; ring, two limits, NumPy's allocator, memmove, memset
; The size in the cache's header is the total of the idle blocks.

declare i64 @llvm.ctlz.i64(i64, i1)

define internal void @unlink(ptr %cache, ptr %header) #0 {
  %fields = load %Header, ptr %header
  %older = extractvalue %Header %fields, 0
  %newer = extractvalue %Header %fields, 1
  %size = extractvalue %Header %fields, 2
  %link = getelementptr %Header, ptr %older, i64 0, i32 1
  store ptr %newer, ptr %link
  store ptr %older, ptr %newer
  %idle.at = getelementptr %Header, ptr %cache, i64 0, i32 2
  %idle = load i64, ptr %idle.at
  %less = sub i64 %idle, %size
  store i64 %less, ptr %idle.at
  ret void
}

; Give back the blocks that have been idle longest, until at most `most` bytes are.
define internal void @trim(ptr %cache, i64 %most) #0 {
entry:
  br label %check
check:
  %fields = load %Cache, ptr %cache
  %idle = extractvalue %Cache %fields, 0, 2
  %over = icmp sgt i64 %idle, %most
  br i1 %over, label %release, label %done
release:
  %oldest = extractvalue %Cache %fields, 0, 1
  call void @unlink(ptr %cache, ptr %oldest)
  %header = load %Header, ptr %oldest
  %size = extractvalue %Header %header, 2
  %start = extractvalue %Header %header, 3
  %whole = add i64 %size, 128
  %system.at = extractvalue %Cache %fields, 3
  %system = load %Allocator, ptr %system.at
  %context = extractvalue %Allocator %system, 0
  %free = extractvalue %Allocator %system, 4
  call void %free(ptr %context, ptr %start, i64 %whole)
  br label %check
done:
  ret void
}

; Take the newest idle block of this size, which is the likeliest to be in the processor's cache.
define ptr @SELF(ptr %cache, i64 %asked) #0 {
entry:
  ; Sixteen sizes to each doubling let arrays of nearly equal shapes share blocks.
  %least = or i64 %asked, 1024
  %zeros = call i64 @llvm.ctlz.i64(i64 %least, i1 true)
  %low = lshr i64 576460752303423487, %zeros
  %last = sub i64 %asked, 1
  %filled = or i64 %last, %low
  %size = add i64 %filled, 1
  br label %next
next:
  %previous = phi ptr [%cache, %entry], [%block, %compare]
  %block = load ptr, ptr %previous
  %finished = icmp eq ptr %block, %cache
  br i1 %finished, label %miss, label %compare
compare:
  %held.at = getelementptr %Header, ptr %block, i64 0, i32 2
  %held = load i64, ptr %held.at
  %fits = icmp eq i64 %held, %size
  br i1 %fits, label %hit, label %next
hit:
  call void @unlink(ptr %cache, ptr %block)
  %reused = getelementptr %Header, ptr %block, i64 1
  ret ptr %reused
miss:
  ; Idle blocks of other sizes make way, so that they add little to the peak.
  %fields = load %Cache, ptr %cache
  %idle = extractvalue %Cache %fields, 0, 2
  %slack = extractvalue %Cache %fields, 1
  %rest = sub i64 %idle, %size
  %few = icmp slt i64 %rest, %slack
  %kept = select i1 %few, i64 %slack, i64 %rest
  call void @trim(ptr %cache, i64 %kept)
  %system.at = extractvalue %Cache %fields, 3
  %system = load %Allocator, ptr %system.at
  %context = extractvalue %Allocator %system, 0
  %malloc = extractvalue %Allocator %system, 1
  %whole = add i64 %size, 128
  %start = call ptr %malloc(ptr %context, i64 %whole)
  %failed = icmp eq ptr %start, null
  br i1 %failed, label %none, label %align
none:
  ret ptr null
align:
  %address = ptrtoint ptr %start to i64
  %excess = and i64 %address, 63
  %offset = sub i64 128, %excess
  %data = getelementptr i8, ptr %start, i64 %offset
  %size.at = getelementptr %Header, ptr %data, i64 -1, i32 2
  store i64 %size, ptr %size.at
  %start.at = getelementptr %Header, ptr %data, i64 -1, i32 3
  store ptr %start, ptr %start.at
  ret ptr %data
}

define void @SELF_free(ptr %cache, ptr %data, i64 %asked) #0 {
  %block = getelementptr %Header, ptr %data, i64 -1
  %fields = load %Cache, ptr %cache
  %newest = extractvalue %Cache %fields, 0, 0
  store ptr %newest, ptr %block
  %newer.at = getelementptr %Header, ptr %block, i64 0, i32 1
  store ptr %cache, ptr %newer.at
  %link = getelementptr %Header, ptr %newest, i64 0, i32 1
  store ptr %block, ptr %link
  store ptr %block, ptr %cache
  %size.at = getelementptr %Header, ptr %block, i64 0, i32 2
  %size = load i64, ptr %size.at
  %idle = extractvalue %Cache %fields, 0, 2
  %more = add i64 %idle, %size
  %idle.at = getelementptr %Header, ptr %cache, i64 0, i32 2
  store i64 %more, ptr %idle.at
  %most = extractvalue %Cache %fields, 2
  call void @trim(ptr %cache, i64 %most)
  ret void
}

define ptr @SELF_calloc(ptr %cache, i64 %count, i64 %each) #0 {
entry:
  %size = mul i64 %count, %each
  %data = call ptr @SELF(ptr %cache, i64 %size)
  %failed = icmp eq ptr %data, null
  br i1 %failed, label %done, label %clear
clear:
  %fields = load %Cache, ptr %cache
  %memset = extractvalue %Cache %fields, 5
  call ptr %memset(ptr %data, i32 0, i64 %size)
  br label %done
done:
  ret ptr %data
}

define ptr @SELF_realloc(ptr %cache, ptr %old, i64 %size) #0 {
entry:
  %data = call ptr @SELF(ptr %cache, i64 %size)
  %failed = icmp eq ptr %data, null
  br i1 %failed, label %done, label %move
move:
  %held.at = getelementptr %Header, ptr %old, i64 -1, i32 2
  %held = load i64, ptr %held.at
  %shrinks = icmp ult i64 %size, %held
  %moved = select i1 %shrinks, i64 %size, i64 %held
  %fields = load %Cache, ptr %cache
  %memmove = extractvalue %Cache %fields, 4
  call ptr %memmove(ptr %data, ptr %old, i64 %moved)
  call void @SELF_free(ptr %cache, ptr %old, i64 %held)
  br label %done
done:
  ret ptr %data
}
