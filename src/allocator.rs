//! The program's memory allocator, and its settings.

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Huge pages make a large L1 quicker to read. Few arenas and a short decay keep resident memory
/// close to what is in use, however many threads there are. A thread's spare blocks are trimmed
/// seldom, since its next batch of requests needs them all again.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "jemalloc reads a pointer to a C string from this symbol")]
#[unsafe(export_name = "_rjem_malloc_conf")]
static SETTINGS: &u8 =
    &c"thp:always,narenas:4,dirty_decay_ms:1000,tcache_gc_incr_bytes:4194304".to_bytes()[0];
