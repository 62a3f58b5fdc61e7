//! The program's memory allocator, and its settings.

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// - Huge pages make a large L1 quicker to read.
/// - Few arenas and a short decay keep resident memory near what is in use, with any number of threads.
/// - A freed block of 2 MiB or more goes back to the system at once, since small ones cannot reuse it.
/// - A busy thread frees a batch of requests' blocks at once and soon needs them all again, so it
///   keeps more of them, for longer.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "jemalloc reads a pointer to a C string from this symbol")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static SETTINGS: &u8 = &c"thp:always,narenas:2,dirty_decay_ms:1000,oversize_threshold:2097152,\
    tcache_ncached_max:1-8192:256,tcache_gc_incr_bytes:4194304"
    .to_bytes()[0];
