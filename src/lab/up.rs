//! Creates a lab, or reconciles an existing one with its inventory after a change or a crash.

use std::{collections::BTreeMap, path::Path, sync::Mutex};

use tokio_util::sync::CancellationToken;

use super::{
    Driver, Lab, LabOptions, ProgressCallback, container,
    directory::{self, LabDirectory},
    forward, keys,
    lifecycle::{remove_lab, wait_for_sshd},
    network::Network,
    os::OsSelection,
    rewrite,
    state::{BaseImage, LabState, Machine, OsImage, Ports, STATE_FORMAT},
    tool::interrupted_error,
};
use crate::{
    inventory::{Cluster, Inventory},
    model::{Error, NodeName, Result},
};

/// Starts a blank machine for each node that has none, writes the lab's inventory to `output_path`, and waits
/// for every sshd. A new lab that fails or is cancelled is removed again.
pub fn up(
    inventory: &Inventory,
    output_path: &Path,
    options: &LabOptions,
    progress: ProgressCallback,
    cancel: &CancellationToken,
) -> Result<Lab> {
    let output_path = std::path::absolute(output_path)?;
    let directory = rewrite::find_lab_directory(&output_path, &options.state_dir)?;
    directory.create()?;
    let _lock = directory.lock()?;
    let previous = LabState::load(&directory)?;
    let (is_new, output_existed) = (previous.is_none(), output_path.exists());
    let result =
        build_desired_state(&directory, &inventory.cluster, previous.as_ref(), options, progress, cancel)
            .and_then(|state| {
                let mut lab = Lab { directory: directory.clone(), state };
                if let Some(previous) = &previous {
                    power_off_changed_machines(&lab, previous, progress)?;
                }
                set_up_network(&mut lab)?;
                directory::write_atomically(
                    &output_path,
                    rewrite::render_lab_inventory(&inventory.document, &lab)?,
                )?;
                power_on_all(&lab, progress, cancel)?;
                Ok(lab)
            });
    result.map_err(|error| {
        if is_new {
            roll_back_new_lab(&directory, (!output_existed).then_some(&output_path), error)
        } else {
            error
        }
    })
}

/// Computes the lab's new state from `cluster` and `previous`, and builds any missing image.
fn build_desired_state(
    directory: &LabDirectory,
    cluster: &Cluster,
    previous: Option<&LabState>,
    options: &LabOptions,
    progress: ProgressCallback,
    cancel: &CancellationToken,
) -> Result<LabState> {
    let mut machines = merge_machines(cluster, previous);
    let network = Network::from_cluster(cluster)?;
    let backend = options.driver.backend();
    if options.driver == Driver::Vm && !options.os.is_empty() {
        return Err(Error::new(
            "`--os` applies only to container machines",
            "leave out `--os`, and choose the system of virtual machines with `--image`",
        ));
    }
    let selection = OsSelection::new(&options.os, &machines.keys().collect::<Vec<_>>())?;
    let default_os = previous.map(|state| state.default_os).or(selection.default).unwrap_or_default();
    let existing_base =
        previous.map(|state| validate_existing_base(state, options, &selection)).transpose()?;
    backend.allocate_resources(directory, &mut machines)?;
    let base = existing_base
        .map_or_else(|| backend.prepare_image(directory, options, default_os, progress, cancel), Ok)?;
    for (name, machine) in &mut machines {
        if let Some(&os) = selection.by_node.get(name)
            && os != default_os
            && machine.os_override.is_none()
        {
            let image = container::ensure_image(os, &options.cache_dir, progress, cancel)?;
            machine.os_override = Some(OsImage { os, image });
        }
    }
    Ok(LabState {
        format: STATE_FORMAT,
        cluster: rewrite::derive_lab_name(&cluster.name)?,
        driver: options.driver,
        base,
        default_os,
        network,
        machines,
        ports: previous.map_or_else(Ports::new, |state| state.ports.clone()),
    })
}

/// Returns a machine for each node of `cluster`, plus the machines of `previous` whose nodes were removed.
fn merge_machines(cluster: &Cluster, previous: Option<&LabState>) -> BTreeMap<NodeName, Machine> {
    let mut machines: BTreeMap<_, _> = previous.map(|state| state.machines.clone()).unwrap_or_default();
    for machine in machines.values_mut() {
        machine.is_listed = false;
        machine.roles.clear();
    }
    for (name, node) in &cluster.nodes {
        let machine = Machine {
            address: node.address,
            address6: node.address6,
            is_listed: true,
            roles: node.roles.clone(),
            containerd_dir: node.containerd_dir().to_owned(),
            memory_mib: machines.get(name).map_or(0, |machine| machine.memory_mib),
            os_override: machines.get(name).and_then(|machine| machine.os_override.clone()),
        };
        machines.insert(name.clone(), machine);
    }
    machines
}

/// Returns an existing lab's base image. Fails if an image is missing, or if `options` asks for another
/// driver, image or OS: disks store only their differences from the image, so it cannot change.
fn validate_existing_base(
    state: &LabState,
    options: &LabOptions,
    selection: &OsSelection,
) -> Result<BaseImage> {
    let changed_machine = state.machines.iter().find(|(name, machine)| {
        selection.by_node.get(name).is_some_and(|os| *os != state.machine_os(machine))
    });
    let images = state.machines.values().map(|machine| state.machine_image(machine));
    let missing_image = images.chain([state.base.image.as_path()]).find(|image| !image.exists());
    let is_other_image = |image: &Path| image.canonicalize().ok().as_ref() != Some(&state.base.image);
    let reason = if state.driver != options.driver {
        format!("this lab already runs on the {} driver", state.driver)
    } else if options.image.as_deref().is_some_and(is_other_image) {
        format!("this lab already runs on the image {}", state.base.image.display())
    } else if selection.default.is_some_and(|os| os != state.default_os) {
        format!("this lab already runs {}", state.default_os)
    } else if let Some((name, machine)) = changed_machine {
        format!("{name} already runs {} in this lab", state.machine_os(machine))
    } else if let Some(image) = missing_image {
        format!("this lab's image {} no longer exists", image.display())
    } else {
        return Ok(state.base.clone());
    };
    Err(Error::new(reason, "remove it with `kprov lab down` first, or pass another file to `-o`"))
}

/// Powers off machines whose addresses or containerd directory changed, so that they boot with the new
/// settings. A removed node's machine whose address another node now uses is also marked to stay off.
fn power_off_changed_machines(lab: &Lab, previous: &LabState, progress: ProgressCallback) -> Result<()> {
    let (old, new) = (&previous.network, &lab.state.network);
    let network_changed = (old.gateway, old.prefix) != (new.gateway, new.prefix);
    for (node, old_machine) in &previous.machines {
        let new_machine = lab.get_machine(node)?;
        let uses_same_address = |other: &Machine| other.address == new_machine.address && other.is_listed;
        if !new_machine.is_listed && lab.state.machines.values().any(uses_same_address) {
            fs_err::create_dir_all(lab.directory.machine_path(node))?;
            fs_err::write(lab.directory.power_off_marker_path(node), "")?;
        } else if !network_changed
            && (old_machine.address, old_machine.address6, &old_machine.containerd_dir)
                == (new_machine.address, new_machine.address6, &new_machine.containerd_dir)
        {
            continue;
        }
        if lab.backend().is_running(&lab.directory, node) {
            progress(&format!("powering off {node}, because its network or containerd settings changed"));
            lab.backend().power_off(&lab.directory, node)?;
        }
    }
    Ok(())
}

/// Starts the network and the port forwarder, saves the assigned ports, and writes the SSH keys.
fn set_up_network(lab: &mut Lab) -> Result<()> {
    lab.state.save(&lab.directory)?;
    lab.backend().start_network(lab)?;
    lab.state.ports = forward::ensure_forwarder(lab)?;
    lab.state.save(&lab.directory)?;
    keys::write_keys(lab)
}

/// With more concurrent boots, a large lab's machines compete for CPU and exceed their boot timeout.
const MAX_CONCURRENT_BOOTS: usize = 12;

/// Boots all machines that are not marked as powered off. The first error cancels the remaining boots.
fn power_on_all(lab: &Lab, progress: ProgressCallback, cancel: &CancellationToken) -> Result<()> {
    let nodes: Vec<_> = lab
        .state
        .machines
        .keys()
        .filter(|node| !lab.directory.power_off_marker_path(node).exists())
        .collect();
    progress(&format!("waiting for {} {} machine(s)", nodes.len(), lab.state.driver));
    let cancel_boots = &cancel.child_token();
    let first_error = &std::sync::OnceLock::new();
    let queue = Mutex::new(nodes.into_iter());
    let next_node = || queue.lock().ok()?.next().filter(|_| !cancel_boots.is_cancelled());
    let boot_queued_nodes = || {
        while let Some(node) = next_node() {
            match lab.backend().power_on(lab, node).and_then(|()| wait_for_sshd(lab, node, cancel_boots)) {
                Ok(()) => progress(&format!("{node} is up")),
                Err(error) => {
                    first_error.get_or_init(|| error);
                    cancel_boots.cancel();
                }
            }
        }
    };
    std::thread::scope(|scope| (0..MAX_CONCURRENT_BOOTS).for_each(|_| _ = scope.spawn(boot_queued_nodes)));
    if cancel.is_cancelled() {
        return Err(interrupted_error());
    }
    first_error.get().cloned().map_or(Ok(()), Err)
}

/// Removes a new lab that failed to start, and `inventory` if given. Returns `error`, with an extra hint if
/// the cleanup fails too.
fn roll_back_new_lab(directory: &LabDirectory, inventory: Option<&Path>, error: Error) -> Error {
    match remove_lab(directory).and_then(|()| inventory.map_or(Ok(()), directory::remove_if_exists)) {
        Ok(()) => error,
        Err(cleanup_error) => {
            let fix = format!("{}; also run `kprov lab down`, because {cleanup_error}", error.fix);
            Error { fix, ..error }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::lab::Os;

    #[test]
    fn a_lab_saved_without_os_fields_runs_debian_12_and_rejects_another_os() {
        let image = tempfile::tempdir().unwrap();
        let machine =
            json!({ "address": "192.0.2.11", "is_listed": true, "roles": [], "containerd_dir": "/c" });
        let state: LabState = serde_json::from_value(json!({
            "format": STATE_FORMAT, "cluster": "test-lab", "driver": "container", "image": image.path(),
            "network": {"gateway": "198.19.255.1", "prefix": 24, "vip": null, "balancer_port": null}, "machines": { "m1": machine }, "ports": {},
        }))
        .unwrap();
        let options = LabOptions {
            driver: Driver::Container,
            image: None,
            os: Vec::new(),
            state_dir: image.path().into(),
            cache_dir: image.path().into(),
        };
        let check_selection = |default, by_node: &[(&str, Os)]| {
            let by_node = by_node.iter().map(|(name, os)| (name.parse().unwrap(), *os)).collect();
            let base = validate_existing_base(&state, &options, &OsSelection { default, by_node });
            base.map(drop).map_err(|error| error.reason)
        };
        assert_eq!(
            check_selection(Some(Os::Debian12), &[("m1", Os::Debian12), ("new", Os::Debian13)]),
            Ok(())
        );
        assert_eq!(check_selection(Some(Os::Debian13), &[]).unwrap_err(), "this lab already runs debian-12");
        assert_eq!(
            check_selection(None, &[("m1", Os::Debian13)]).unwrap_err(),
            "m1 already runs debian-12 in this lab"
        );
    }
}
