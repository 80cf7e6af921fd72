//! Runs helm on a master.

use std::{path::Path, time::Duration};

use serde_json::{Value, json};

use crate::{
    k8s::object::ObjectId,
    model::{AddonName, Digest, Result, Version},
    resource::chart::{Chart, RenderedChart},
    ssh::{Host, Input, Script},
};

/// Where and how [`render_chart`] runs helm.
#[derive(Clone, Copy)]
pub struct Renderer<'a> {
    pub master: &'a (dyn Host + 'static),
    pub kubernetes: Version,
    /// The path and digest of a local helm binary, for a master that has none. It is not stored there.
    pub local_helm: Option<(&'a Path, Digest)>,
}

/// Whether a chart is rendered for a first install, or for an upgrade of its release.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReleaseOperation {
    Install,
    Upgrade,
}

/// Appends the functions of `helm.sh`, and the commands that store `chart` and its values.
fn append_chart_files(script: &mut Script, chart: &Chart) {
    script.append_line(include_str!("helm.sh")).append_line("open_chart_files");
    script.append_file_write("/proc/self/fd/3", &chart.archive.bytes);
    script.append_file_write("/proc/self/fd/4", &chart.values.bytes);
}

fn format_seconds(timeout: Duration) -> String {
    (timeout.as_secs() + 1).to_string()
}

/// Runs `helm template`, which changes nothing.
pub async fn render_chart(
    renderer: Renderer<'_>,
    chart: &Chart,
    operation: ReleaseOperation,
) -> Result<RenderedChart> {
    let (mut script, mut input) = (Script::default(), Input::None);
    append_chart_files(&mut script, chart);
    if let Some((path, digest)) = renderer.local_helm {
        script.append_command("receive_helm", [digest.to_string()]);
        input = Input::Reader(Box::new(fs_err::File::open(path)?));
    }
    let is_upgrade = operation == ReleaseOperation::Upgrade;
    let (kubernetes, upgrade_flag) = (renderer.kubernetes.to_string(), format!("--is-upgrade={is_upgrade}"));
    script.append_command(
        "render_chart",
        [&kubernetes, &upgrade_flag, "--namespace", &chart.namespace, chart.release.as_str()],
    );
    let output =
        script.run(renderer.master, input, &format!("render the chart of {}", chart.release)).await?;
    RenderedChart::parse(chart, &output.stdout, if is_upgrade { "-upgrade" } else { "-install" })
}

/// Appends `helm upgrade --install` to `script`, runs it on `master` and returns its output. Each of `patches` is
/// a JSON patch for one rendered object.
pub async fn install_chart(
    master: &(dyn Host + 'static),
    mut script: Script,
    chart: &Chart,
    patches: &[(ObjectId, Vec<Value>)],
    timeout: Duration,
) -> Result<String> {
    append_chart_files(&mut script, chart);
    let seconds = format_seconds(timeout);
    let mut arguments = vec![&seconds, "--namespace", &chart.namespace, chart.release.as_str()];
    if !patches.is_empty() {
        let patches = patches.iter().map(|(id, operations)| {
            json!({ "target": { "group": id.group(), "kind": id.kind, "name": id.name }, "patch": json!(operations).to_string() })
        });
        let kustomization = json!({ "resources": ["rendered.yaml"], "patches": patches.collect::<Vec<_>>() });
        script.append_line("create_post_renderer; cd \"$plugin\"");
        script.append_file_write("kustomization.yaml", kustomization.to_string().as_bytes());
        arguments.push("--post-renderer=kprov");
    }
    script.append_command("install_chart", arguments);
    Ok(script.run(master, Input::None, &format!("install the chart of {}", chart.release)).await?.stdout)
}

/// Runs `helm uninstall` on `master`, and returns its output.
pub async fn uninstall_chart(
    master: &(dyn Host + 'static),
    release: &AddonName,
    namespace: &str,
    timeout: Duration,
) -> Result<String> {
    let mut script = Script::default();
    script.append_line(include_str!("helm.sh"));
    script.append_command(
        "uninstall_chart",
        [&format_seconds(timeout), "--namespace", namespace, release.as_str()],
    );
    Ok(script.run(master, Input::None, &format!("uninstall {release}")).await?.stdout)
}
