//! The buffers that the kernel receives into. A socket borrows one only while its bytes wait to be handled.

use std::{
    alloc::{Layout, alloc_zeroed, handle_alloc_error},
    io,
    ptr::NonNull,
    sync::atomic::{AtomicU16, Ordering},
};

use io_uring::{IoUring, types::BufRingEntry};

pub const GROUP: u16 = 0;
/// When all are in use, receives pause until some come back.
const COUNT: u16 = 256;
/// Clients send hellos and pongs, of a few hundred bytes.
const SIZE: usize = 1024;

/// The kernel wants the entries on a page boundary, and pages are 64 KiB at most.
#[repr(C, align(65536))]
struct BufferMemory {
    entries: [BufRingEntry; COUNT as usize],
    buffers: [[u8; SIZE]; COUNT as usize],
}

/// The memory is never freed: the kernel tears a ring down in the background, and may write here until it is done.
pub struct Buffers {
    memory: NonNull<BufferMemory>,
    tail: u16,
}

// SAFETY: this is the only pointer to the memory outside the kernel, and nothing in it belongs to a thread.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn register(ring: &IoUring) -> io::Result<Self> {
        let layout = Layout::new::<BufferMemory>();
        // SAFETY: the layout is not empty, and all zeroes is a valid `Memory`.
        let memory = NonNull::new(unsafe { alloc_zeroed(layout) }).unwrap_or_else(|| handle_alloc_error(layout));
        // SAFETY: the memory starts with `COUNT` aligned entries, and is never freed.
        unsafe { ring.submitter().register_buf_ring_with_flags(memory.as_ptr() as u64, COUNT, GROUP, 0) }?;
        let mut buffers = Self { memory: memory.cast(), tail: 0 };
        (0..COUNT).for_each(|id| buffers.provide(id));
        Ok(buffers)
    }

    /// Lends the first `length` bytes of a buffer to `read`, then gives the buffer back to the kernel.
    ///
    /// # Safety
    ///
    /// `id` comes from a completion of this ring, and each completion is passed once.
    pub unsafe fn consume(&mut self, id: u16, length: usize, read: impl FnOnce(&mut [u8])) {
        // SAFETY: by the contract, the kernel is done with this buffer until it is provided again.
        let buffer = unsafe { &mut (*self.memory.as_ptr()).buffers[usize::from(id)] };
        read(&mut buffer[..length]);
        self.provide(id);
    }

    fn provide(&mut self, id: u16) {
        let memory = self.memory.as_ptr();
        // SAFETY: there are as many entries as buffers and we hold one buffer, so the kernel is not reading the entry
        // at the tail. The tail counter overlays a reserved field of the first entry, which the setters leave alone.
        unsafe {
            let entry = &mut (*memory).entries[usize::from(self.tail % COUNT)];
            entry.set_addr(&raw mut (*memory).buffers[usize::from(id)] as u64);
            entry.set_len(SIZE as u32);
            entry.set_bid(id);
            self.tail = self.tail.wrapping_add(1);
            AtomicU16::from_ptr(BufRingEntry::tail(memory.cast()).cast_mut()).store(self.tail, Ordering::Release);
        }
    }
}
