//! The images that Cilium's chart renders. Helm runs only on a master, and a bundle is written without one, so
//! this module applies the chart's conditions and its `cilium.image` helper to the chart's own `values.yaml`.

use std::{
    collections::BTreeSet,
    io::{self, Read},
};

use flate2::read::GzDecoder;
use serde_json::Value;

use crate::{
    inventory::merge_tables,
    k8s::manifest,
    model::{Context, Result},
    resource::chart::Chart,
};

const MAX_UNPACKED_SIZE: u64 = 100 << 20;

pub(super) fn list_images(chart: &Chart) -> Result<BTreeSet<String>> {
    let defaults = read_values_file(&chart.archive.bytes).or_error(
        format!("cannot read values.yaml from the chart of {}", chart.release),
        "check the add-on's `chart`, `repository` and `version`",
    )?;
    let mut values =
        manifest::parse_value(&format!("values.yaml of the chart of {}", chart.release), &defaults)?;
    let overrides =
        serde_json::from_slice(&chart.values.bytes).or_internal_error("a chart's values are not JSON")?;
    if let Some(values) = values.as_object_mut() {
        merge_tables(values, &overrides);
    }
    Ok(select_images(&values))
}

/// Returns the chart's top-level `values.yaml`, or no bytes if it has none. Subcharts' files are ignored.
fn read_values_file(archive: &[u8]) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    for entry in tar::Archive::new(GzDecoder::new(archive).take(MAX_UNPACKED_SIZE)).entries()? {
        let mut entry = entry?;
        if entry.path()?.iter().skip(1).eq(["values.yaml"]) {
            entry.read_to_end(&mut contents)?;
            break;
        }
    }
    Ok(contents)
}

/// The value at the dotted `path`, or null.
fn get_value<'a>(values: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(values, |value, key| &value[key])
}

fn select_images(values: &Value) -> BTreeSet<String> {
    let is_true = |path| get_value(values, path) == true;
    let uses_certgen = |prefix: &str| {
        let auto = &get_value(values, prefix)["tls"]["auto"];
        auto["enabled"] == true && auto["method"] == "cronJob"
    };
    let (has_hubble, has_mesh) = (is_true("hubble.enabled"), is_true("clustermesh.useAPIServer"));
    let has_ui = is_true("hubble.ui.enabled") && (has_hubble || is_true("hubble.ui.standalone.enabled"));
    let has_certgen = has_hubble && is_true("hubble.tls.enabled") && uses_certgen("hubble")
        || has_mesh && uses_certgen("clustermesh.apiserver");
    let has_mesh_dns_job =
        is_true("clustermesh.mcsapi.enabled") && is_true("clustermesh.mcsapi.corednsAutoConfigure.enabled");
    let has_spire = is_true("authentication.mutual.spire.enabled")
        && is_true("authentication.mutual.spire.install.enabled");
    let has_ztunnel = is_true("encryption.enabled") && get_value(values, "encryption.type") == "ztunnel";
    let conditions = [
        ("image", true),
        // `envoy.enabled` is null by default, which enables the DaemonSet.
        ("envoy.image", is_true("l7Proxy") && get_value(values, "envoy.enabled") != false),
        ("nodeinit.image", is_true("nodeinit.enabled")),
        ("preflight.image", is_true("preflight.enabled")),
        ("preflight.envoy.image", is_true("preflight.enabled")),
        ("hubble.relay.image", has_hubble && is_true("hubble.relay.enabled")),
        ("hubble.ui.frontend.image", has_ui),
        ("hubble.ui.backend.image", has_ui),
        ("certgen.image", has_certgen),
        ("clustermesh.apiserver.image", has_mesh || has_mesh_dns_job),
        ("authentication.mutual.spire.install.initImage", has_spire),
        ("authentication.mutual.spire.install.agent.image", has_spire),
        ("authentication.mutual.spire.install.server.image", has_spire),
        ("encryption.ztunnel.image", has_ztunnel),
        ("standaloneDnsProxy.image", is_true("standaloneDnsProxy.enabled")),
    ];
    conditions
        .into_iter()
        .filter(|(_, is_rendered)| *is_rendered)
        .filter_map(|(path, _)| format_reference(get_value(values, path), "", "digest"))
        .chain(format_operator_reference(values).filter(|_| is_true("operator.enabled")))
        .collect()
}

/// The operator has one repository and one digest for each cloud.
fn format_operator_reference(values: &Value) -> Option<String> {
    let clouds = [("eni", "aws"), ("azure", "azure"), ("alibabacloud", "alibabacloud")];
    let cloud = clouds
        .into_iter()
        .find(|(key, _)| values[key]["enabled"] == true)
        .map_or("generic", |(_, name)| name);
    let image = &values["operator"]["image"];
    let suffix = format!("-{cloud}{}", image["suffix"].as_str().unwrap_or_default());
    format_reference(image, &suffix, &format!("{cloud}Digest"))
}

/// `image` is a table of the chart's values or, for SPIRE, may be a whole reference.
fn format_reference(image: &Value, repository_suffix: &str, digest_key: &str) -> Option<String> {
    let get_text = |key: &str| image[key].as_str().filter(|text| !text.is_empty());
    if let Some(reference) = image.as_str().or(get_text("override")) {
        return Some(reference.into());
    }
    let tag = get_text("tag").map(|tag| format!(":{tag}")).unwrap_or_default();
    let digest = get_text(digest_key).filter(|_| image["useDigest"] == true);
    let digest = digest.map(|digest| format!("@{digest}")).unwrap_or_default();
    Some(format!("{}{repository_suffix}{tag}{digest}", get_text("repository")?))
}
