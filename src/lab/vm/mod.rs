//! The VM driver: QEMU guests that boot a cloud image. They have their own kernels and do not need root.

mod backend;
mod image;
mod qemu;
mod resources;
mod seed;
mod switch;
mod tcp;

pub(super) use self::{backend::VmBackend, switch::start_switch, tcp::TcpStack};
