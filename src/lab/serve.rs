//! The entry points of the lab's daemons, which run as `kprov lab serve`.

use std::{
    net::{Ipv4Addr, SocketAddrV4, TcpListener},
    path::PathBuf,
};

use super::{
    container,
    daemon::Job,
    directory::{self, LabDirectory},
    forward::{FORWARDER_STATUS_FILE, ForwarderStatus, Routes},
    relay::{Dialer, Route},
    state::{Driver, LabState, Ports},
    vm,
};
use crate::model::{Context, Error, Result};

/// Runs `job` for the lab in `directory`. Returns only on an error, or if the lab was removed.
pub fn run_job(job: Job, directory: PathBuf) -> Result<()> {
    let directory = LabDirectory::from_path(directory)
        .ok_or_else(|| Error::internal("`lab serve` needs the path of a lab directory"))?;
    match job {
        Job::HoldNamespace => loop {
            std::thread::park();
        },
        Job::ForwardPorts => run_forwarder(&directory),
        Job::RestartMachines => container::run_restart_loop(&directory),
    }
}

/// Binds a loopback port for each route, records the ports in `listening.json`, and relays connections.
fn run_forwarder(directory: &LabDirectory) -> Result<()> {
    let state =
        LabState::load(directory)?.ok_or_else(|| Error::internal("the forwarder's lab has no state"))?;
    let routes = Routes::from_state(&state);
    let (mut listeners, mut ports) = (Vec::new(), Ports::new());
    // Bind previously assigned ports first, so that a new route cannot get a port that the lab's inventory
    // already uses.
    let mut host_routes: Vec<_> = routes.from_host.iter().collect();
    host_routes.sort_by_key(|(name, _)| !state.ports.contains_key(*name));
    for (name, targets) in host_routes {
        let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
        let listener = bind(state.get_port(name).unwrap_or(0)).or_else(|_| bind(0))?;
        ports.insert(name.clone(), listener.local_addr()?.port());
        listeners.push((listener, targets.clone()));
    }
    if state.driver == Driver::Container {
        // The listeners stay in the host's network namespace. Threads that start later inherit the lab's.
        container::enter_network_namespace(directory)?;
    }
    tokio::runtime::Runtime::new()?.block_on(async {
        let dialer = match state.driver {
            Driver::Container => Dialer::Namespace,
            Driver::Vm => Dialer::Switch(vm::start_switch(&state)?),
        };
        let route = |targets: &[SocketAddrV4]| Route { dialer: dialer.clone(), targets: targets.into() };
        for (listener, targets) in listeners {
            route(&targets).serve(listener)?;
        }
        if let Some((address, masters)) = &routes.balancer {
            route(masters).serve_on_gateway(*address)?;
        }
        let status_json = serde_json::to_vec(&ForwarderStatus { routes, ports })
            .or_internal_error("cannot record the lab's ports")?;
        directory::write_atomically(&directory.join(FORWARDER_STATUS_FILE), status_json)?;
        std::future::pending().await
    })
}
