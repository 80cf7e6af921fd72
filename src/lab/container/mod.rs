//! The container driver: runc containers that boot systemd. They are fast, but share the host's kernel and
//! need root.

mod backend;
mod cgroup;
mod disk;
mod image;
mod restart;
mod runc;
mod spec;
mod switch;
mod tools;

pub(super) use self::{
    backend::{ContainerBackend, remove_machines},
    image::ensure_image,
    restart::run_restart_loop,
    switch::enter_network_namespace,
};
