//! `NodeApi` over a simulated machine.

use std::{
    collections::BTreeMap,
    io::Read,
    net::{Ipv4Addr, SocketAddrV4},
    sync::Arc,
    time::Duration,
};

use futures::future::BoxFuture;
use kprov::{
    client::{
        etcd::EtcdApi,
        https::{HttpResponse, TlsConfig},
        kubernetes::KubeApi,
    },
    model::{Endpoint, Error, Result},
    remote::{BOOT_ID_PATH, JournalFilter, LockAttempt, NodeApi, Operation, ProbeTarget, Relay},
    resource::{self, Blob, VERIFIED_MTIME, record},
    ssh::{Host, Input, Output, Stream},
    state::{self, ActiveState, FileState, InterfaceAddress, System, UnitProcess, UnitState},
};
use tokio::{io::AsyncWrite, time::sleep};

use crate::{
    etcd::SimulatedMember,
    faults::{CallKind, Delivery, create_connection_error, create_script_error},
    kube::{SimulatedApiServer, create_response},
    relay::{CONNECT_TIMEOUT, SimulatedRelay},
    services::{API_SERVER, CONTAINERD, ETCD, INGRESS_VIP_UNIT, KUBE_PROXY, KUBELET},
    world::{SharedWorld, VIP, World, get_node_address},
};

const LATENCY: Duration = Duration::from_millis(20);
pub const APP_UNIT: &str = "app.service";

#[derive(Clone)]
pub struct SimulatedNode {
    pub name: String,
    pub world: SharedWorld,
}

impl SimulatedNode {
    /// Simulates one round trip: waits for [`LATENCY`], injects due faults, and runs `handler`.
    pub async fn call<T>(&self, call: CallKind, handler: impl FnOnce(&mut World) -> Result<T>) -> Result<T> {
        sleep(LATENCY).await;
        let mut world = self.world.lock();
        match world.inject_faults(call, &self.name) {
            Delivery::Delivered => handler(&mut world),
            Delivery::Rejected => Err(create_script_error(&self.name)),
            Delivery::RequestLost => Err(create_connection_error(&self.name)),
            Delivery::ReplyLost => handler(&mut world).and(Err(create_connection_error(&self.name))),
        }
    }
}

impl World {
    fn get_unit_state(&self, name: &str, unit: &str) -> UnitState {
        let machine = &self.machines[name];
        let Some(unit) = machine.units.get(unit).filter(|_| !machine.runs_static_pod(unit)) else {
            return UnitState::default();
        };
        let activity = match (&unit.process, unit.restarts_at) {
            (Some(_), _) => ActiveState::Running,
            (None, Some(_)) => ActiveState::AutoRestarting,
            (None, None) => ActiveState::Inactive,
        };
        let uptime = unit.process.as_ref().map(|process| self.now.saturating_sub(process.started_at));
        UnitState {
            active_state: activity,
            enabled: unit.is_enabled,
            restart_count: unit.restart_count,
            uptime,
        }
    }

    fn describe_system(&self, name: &str) -> System {
        let machine = &self.machines[name];
        let addresses = [get_node_address(name)].into_iter().chain(self.list_held_vips(name));
        let create_address = |address| InterfaceAddress {
            net: ipnet::Ipv4Net::new_assert(address, 24),
            interface: "eth0".into(),
            mtu: machine.mtu,
        };
        let traces =
            [ETCD, CONTAINERD, KUBELET].into_iter().filter(|unit| !machine.read_unit_file(unit).is_empty());
        System {
            arch: "x86_64".into(),
            kernel: "6.1.0".into(),
            machine_id: name.into(),
            boot_id: machine.boot_count.to_string(),
            has_systemd: true,
            cgroup_v2: true,
            cpu_count: 4,
            memory_mib: 8000,
            addresses: addresses.map(create_address).collect(),
            routes: vec![(Default::default(), "eth0".into())],
            pod_route_count: machine.read_file("/etc/kprov/peers").lines().count().saturating_sub(1),
            installation_markers: traces.map(Into::into).collect(),
            ..System::default()
        }
    }

    fn probe(&mut self, name: &str, spec: ProbeTarget) -> state::Machine {
        self.run.probed_nodes.insert(name.into());
        let (machine, probe_spec) = (&self.machines[name], spec.probe_spec);
        let mut observed = state::Machine {
            system: self.describe_system(name),
            pending_parts: machine.pending_changes.keys().map(|part| (part.clone(), None)).collect(),
            units: probe_spec
                .units
                .iter()
                .map(|unit| (unit.clone(), self.get_unit_state(name, unit)))
                .collect(),
            sysctls: machine.sysctls.clone(),
            installed_commands: machine.satisfied_commands.clone(),
            images: machine.images.clone(),
            passed_guards: probe_spec
                .guards
                .keys()
                .filter(|guard| machine.satisfied_commands.contains(*guard))
                .cloned()
                .collect(),
            has_etcd_data: machine.etcd_data.is_some(),
            is_restoring: machine.files.contains_key(record::RESTORING_PATH),
            ..state::Machine::default()
        };
        for (path, file) in &machine.files {
            if probe_spec.read_files.contains(path)
                || path.starts_with("/var/lib/kprov/") && path.ends_with(".json")
            {
                observed.file_contents.insert(path.clone(), file.text.to_string());
            }
            if probe_spec.paths.contains(path) || path.starts_with(resource::STAGING_DIRECTORY) {
                let (digest, link_target) =
                    (probe_spec.hashed_files.contains(path).then_some(file.digest), file.link_target.clone());
                observed.files.insert(
                    path.clone(),
                    FileState {
                        mode: file.mode,
                        owned_by_root: true,
                        mtime: VERIFIED_MTIME,
                        digest,
                        link_target,
                    },
                );
            }
        }
        observed
    }

    fn handle_get(&self, name: &str, endpoint: &Endpoint) -> Option<HttpResponse> {
        let respond = |unit, is_healthy| {
            self.is_alive(name, unit).then(|| create_response(if is_healthy { 200 } else { 500 }, "".into()))
        };
        match endpoint.port {
            _ if endpoint.host.to_string() == VIP.to_string() => {
                self.find_vip_holder().map(|_| create_response(200, "".into()))
            }
            2381 => respond(ETCD, self.is_etcd_serving(name)),
            6443 => respond(API_SERVER, self.find_backing_etcd_cluster(name).is_some()),
            10257 => respond(
                "kube-controller-manager.service",
                self.is_working(name, "kube-controller-manager.service"),
            ),
            10259 => respond("kube-scheduler.service", self.is_working(name, "kube-scheduler.service")),
            10248 | 6445 => respond(KUBELET, true),
            10256 => respond(KUBE_PROXY, true),
            10249 => {
                let is_synced = self.is_working(name, KUBE_PROXY)
                    && self.can_reach_api(name, &self.list_serving_masters());
                let metrics =
                    format!("kubeproxy_sync_proxy_rules_last_timestamp_seconds {}", u8::from(is_synced));
                self.is_alive(name, KUBE_PROXY).then(|| create_response(200, metrics.into()))
            }
            _ => respond(APP_UNIT, self.is_working(name, APP_UNIT)),
        }
    }
}

impl NodeApi for SimulatedNode {
    fn probe<'a>(&'a self, spec: ProbeTarget<'a>) -> BoxFuture<'a, Result<state::Machine>> {
        Box::pin(self.call(CallKind::Read, move |world| Ok(world.probe(&self.name, spec))))
    }

    fn apply<'a>(
        &'a self,
        operations: &'a [Operation],
        input: Input,
        _: &'a str,
    ) -> BoxFuture<'a, Result<String>> {
        let mut bytes = Vec::new();
        if let Input::Reader(mut reader) = input
            && !matches!(operations, [Operation::DiscardInput { .. }])
        {
            reader.read_to_end(&mut bytes).unwrap();
        }
        let is_reboot = operations.iter().any(|operation| matches!(operation, Operation::Reboot { .. }));
        let call = self.call(if is_reboot { CallKind::Reboot } else { CallKind::Write }, move |world| {
            for operation in operations {
                let Some(step) = world.apply_operation(&self.name, operation, &bytes)? else { continue };
                match world.inject_faults(step, &self.name) {
                    Delivery::Delivered => {}
                    Delivery::Rejected => return Err(create_script_error(&self.name)),
                    Delivery::RequestLost | Delivery::ReplyLost => {
                        return Err(create_connection_error(&self.name));
                    }
                }
            }
            Ok(String::new())
        });
        Box::pin(async move {
            if self.world.lock().has_blocked_transfer(&self.name, operations) {
                sleep(CONNECT_TIMEOUT).await;
            }
            call.await
        })
    }

    fn read_file<'a>(&'a self, path: &'a str) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(self.call(CallKind::Read, move |world| {
            let machine = &world.machines[&self.name];
            Ok(if path == BOOT_ID_PATH {
                Some(machine.boot_count.to_string())
            } else if path == kprov::role::INGRESS_READY_PATH {
                world.is_working(&self.name, INGRESS_VIP_UNIT).then(String::new)
            } else {
                machine.files.get(path).map(|file| file.text.to_string())
            })
        }))
    }

    fn read_files<'a>(&'a self, paths: &'a [String]) -> BoxFuture<'a, Result<BTreeMap<String, Blob>>> {
        Box::pin(self.call(CallKind::Read, |world| Ok(world.machines[&self.name].read_files(paths))))
    }

    /// A simulated kubeadm cluster has no symlinks.
    fn list_directory_links<'a>(&'a self, _: &'a [String]) -> BoxFuture<'a, Result<Vec<String>>> {
        Box::pin(self.call(CallKind::Read, |_| Ok(Vec::new())))
    }

    fn inspect_unit<'a>(
        &'a self,
        unit: &'a str,
        _: &'a [&str],
    ) -> BoxFuture<'a, Result<Option<UnitProcess>>> {
        Box::pin(self.call(CallKind::Read, |world| Ok(world.machines[&self.name].inspect_unit(unit))))
    }

    fn get_unit_state<'a>(&'a self, unit: &'a str) -> BoxFuture<'a, Result<UnitState>> {
        Box::pin(self.call(CallKind::Read, |world| Ok(world.get_unit_state(&self.name, unit))))
    }

    fn read_journal<'a>(&'a self, _: &'a str, _: JournalFilter<'a>) -> BoxFuture<'a, Result<String>> {
        Box::pin(self.call(CallKind::Read, |_| Ok(String::new())))
    }

    fn has_address(&self, address: Ipv4Addr) -> BoxFuture<'_, Result<bool>> {
        Box::pin(
            self.call(CallKind::Read, move |world| Ok(world.list_held_vips(&self.name).contains(&address))),
        )
    }

    fn send_get<'a>(
        &'a self,
        endpoint: Endpoint,
        _: &'a str,
        _: Option<TlsConfig>,
    ) -> BoxFuture<'a, Result<HttpResponse>> {
        Box::pin(self.call(CallKind::Read, move |world| {
            world.handle_get(&self.name, &endpoint).ok_or_else(|| create_connection_error(&self.name))
        }))
    }

    /// Simulates the network test, which passes if the node of `pod` has a working kube-proxy.
    fn exec_in_pod<'a>(&'a self, pod: &'a str, _: &'a str) -> BoxFuture<'a, Result<Output>> {
        Box::pin(self.call(CallKind::Read, move |world| {
            let store = world
                .find_backing_etcd_cluster(&self.name)
                .ok_or_else(|| create_connection_error(&self.name))?;
            let pod = world.etcd_clusters[store].objects.get(&("Pod".into(), pod.into()));
            let is_reachable = pod
                .is_some_and(|pod| world.is_working(pod["spec"]["nodeName"].as_str().unwrap(), KUBE_PROXY));
            Ok(Output {
                status: (!is_reachable).into(),
                stdout: "failed: service".into(),
                stderr: String::new(),
            })
        }))
    }

    fn acquire_lock<'a>(&'a self, _: &'a str, _: Duration) -> BoxFuture<'a, Result<LockAttempt>> {
        let node = self.clone();
        let hold_lock = async move {
            let state_changed = node.world.lock().state_changed.clone();
            while node.world.lock().get_or_create_machine(&node.name).outage.is_none() {
                state_changed.notified().await;
            }
        };
        Box::pin(self.call(CallKind::Read, |_| Ok(LockAttempt::Acquired(Box::pin(hold_lock)))))
    }

    fn start_relay(&self, address: SocketAddrV4) -> BoxFuture<'_, Result<Box<dyn Relay>>> {
        Box::pin(SimulatedRelay::start(self, address))
    }

    fn connect_kube(&self, _: TlsConfig) -> Arc<dyn KubeApi> {
        Arc::new(SimulatedApiServer(self.clone()))
    }

    fn connect_etcd(&self, peer: Option<Ipv4Addr>, _: TlsConfig) -> Arc<dyn EtcdApi> {
        Arc::new(SimulatedMember { gateway: self.clone(), peer })
    }

    fn shell(&self) -> Arc<dyn Host> {
        Arc::new(NoShell)
    }
}

/// Simulated machines run no shell, so preflight's network tests stay unknown.
struct NoShell;

fn create_no_shell_error<T: Send>() -> BoxFuture<'static, Result<T>> {
    Box::pin(async { Err(Error::new("a simulated machine has no shell", "use a typed operation")) })
}

impl Host for NoShell {
    fn exec<'a>(
        &'a self,
        _: &'a str,
        _: Input,
        _: &'a mut (dyn AsyncWrite + Send + Unpin),
        _: &'a mut (dyn AsyncWrite + Send + Unpin),
    ) -> BoxFuture<'a, Result<u32>> {
        create_no_shell_error()
    }

    fn start_login_shell(
        &self,
        _: Option<kprov::model::PtyRequest>,
    ) -> BoxFuture<'_, Result<kprov::ssh::LoginShell>> {
        create_no_shell_error()
    }

    fn connect(&self) -> BoxFuture<'_, Result<()>> {
        create_no_shell_error()
    }

    fn open_tunnel<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, Result<Box<dyn Stream>>> {
        create_no_shell_error()
    }
}
