//! The system calls that each kind of thread may make. None takes a path or an address.
//!
//! A thread keeps the filters of the one that started it, so the main thread's holds all others.

use firesteel_jail::Filter;
use libc::*;

use crate::arch::ioctls;
use crate::{pagemap, userfaultfd};

const PUNCH: c_int = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;

/// It runs guest code, and serves the registers of devices.
pub fn vcpu_thread() -> Filter {
    and_vcpus(Filter::base())
}

/// It serves one device's queues, from files and sockets that are open.
pub fn device_thread() -> Filter {
    and_devices(Filter::base())
}

/// It maps the chunks of a hollow layer as the guest comes to them.
pub fn paging_thread() -> Filter {
    Filter::base().allow(&[SYS_read]).allow_if(SYS_ioctl, 1, [userfaultfd::WAKE])
}

/// It builds, saves and resizes the machine, takes descriptors, and starts the other threads.
pub fn main_thread() -> Filter {
    and_devices(and_vcpus(Filter::base()))
        .and_threads()
        .allow(&[SYS_clock_nanosleep, SYS_eventfd2, SYS_epoll_create1])
        .allow(&[SYS_fstat, SYS_lseek, SYS_pread64, SYS_ftruncate, SYS_getrusage])
        .allow(&[SYS_signalfd4, SYS_timer_create, SYS_timer_settime, SYS_timer_delete])
        .allow_if(SYS_fcntl, 1, [F_DUPFD_CLOEXEC as u32])
        .allow_if(SYS_madvise, 2, [MADV_HUGEPAGE as u32])
        .allow_if(SYS_ioctl, 1, [pagemap::scan_ioctl()])
        // They are of no use without the device, which it is given only for a hollow layer.
        .allow_if(SYS_ioctl, 1, [userfaultfd::NEW, userfaultfd::API])
        .allow_if(SYS_ioctl, 1, [userfaultfd::REGISTER, userfaultfd::WAKE])
        .allow_if(SYS_ioctl, 1, ioctls::CONTROL.iter().copied())
}

fn and_vcpus(filter: Filter) -> Filter {
    let filter = filter.allow_if(SYS_madvise, 2, [MADV_DONTNEED as u32]);
    filter.allow_if(SYS_ioctl, 1, [ioctls::RUN, ioctls::IRQ_LINE, ioctls::IOEVENTFD])
}

fn and_devices(filter: Filter) -> Filter {
    filter
        .allow(&[SYS_ppoll, SYS_epoll_pwait, SYS_epoll_ctl, SYS_getrandom, SYS_shutdown])
        .allow(&[SYS_read, SYS_readv, SYS_recvfrom, SYS_recvmsg, SYS_writev])
        .allow(&[SYS_preadv, SYS_pwritev, SYS_pwrite64, SYS_fdatasync])
        .allow_if(SYS_fallocate, 1, [PUNCH as u32])
        .allow_if(SYS_madvise, 2, [MADV_DONTNEED as u32])
        .allow_if(SYS_ioctl, 1, [ioctls::IRQ_LINE, FIONBIO as u32, FIONREAD as u32])
}
