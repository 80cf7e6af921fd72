//! Reads the processes, files and objects of a cluster that kubeadm or Kubespray installed.

use futures::future::try_join_all;
use serde_json::Value;

use crate::{
    client::kubernetes::KubeClient,
    import::cluster::{INSPECTED_UNITS, RENEWAL_TIMER, list_referenced_paths, list_standard_paths},
    k8s::object::ObjectId,
    model::{Error, Result},
    remote::{Hosts, NodeApi},
    resource::adoption::{PROXY_DAEMON_SET, get_unit_name},
    state::{Installation, Installations, InstalledObjects},
};

pub async fn read_installations(hosts: &Hosts) -> Result<Installations> {
    let reads = hosts.iter().map(async |(name, host)| match read_installation(&**host).await {
        Ok(installation) => Ok((name.clone(), installation)),
        Err(error) => Err(Error { reason: format!("{name}: {}", error.reason), ..error }),
    });
    Ok(try_join_all(reads).await?.into_iter().collect())
}

async fn read_installation(host: &dyn NodeApi) -> Result<Installation> {
    let inspections = INSPECTED_UNITS.iter().map(async |(name, query)| {
        Ok::<_, Error>(
            host.inspect_unit(&get_unit_name(name), query).await?.map(|process| (name.to_string(), process)),
        )
    });
    let standard_paths = list_standard_paths();
    let (processes, files, directory_links, timer) = tokio::try_join!(
        try_join_all(inspections),
        host.read_files(&standard_paths),
        host.list_directory_links(&standard_paths),
        host.get_unit_state(RENEWAL_TIMER)
    )?;
    let enabled_timers =
        (timer.enabled || timer.is_running()).then(|| RENEWAL_TIMER.into()).into_iter().collect();
    let mut installation = Installation {
        processes: processes.into_iter().flatten().collect(),
        files,
        directory_links,
        enabled_timers,
    };
    let referenced_files = host.read_files(&list_referenced_paths(&installation)).await?;
    installation.files.extend(referenced_files);
    Ok(installation)
}

pub async fn read_installed_objects(kube: &KubeClient) -> Result<InstalledObjects> {
    let create_id = |api_version, kind, name| ObjectId::new(api_version, kind, Some("kube-system"), name);
    let get_object = async |api_version, kind, name| -> Result<Option<Value>> {
        kube.get(&create_id(api_version, kind, name)).await
    };
    let services = create_id("v1", "Service", "");
    let (kubeadm_config, proxy_daemon_set, proxy_config, dns_services, pods) = tokio::try_join!(
        get_object("v1", "ConfigMap", "kubeadm-config"),
        get_object("apps/v1", "DaemonSet", PROXY_DAEMON_SET),
        get_object("v1", "ConfigMap", PROXY_DAEMON_SET),
        kube.list(&services, &[("labelSelector", "k8s-app=kube-dns")]),
        kube.list_views(None, &[]),
    )?;
    Ok(InstalledObjects { kubeadm_config, proxy_daemon_set, proxy_config, dns_services, pods })
}
