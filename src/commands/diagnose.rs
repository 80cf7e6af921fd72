//! `diagnose`: logs, facts and status from every node, in one archive without secrets.

use std::path::Path;

use flate2::{Compression, write::GzEncoder};
use futures::{StreamExt, stream};
use serde_json::json;

use super::{results, session::Session};
use crate::{
    health::cluster,
    model::{NodeName, Redactor, Result, remove_mask_ids},
    observe::{Observation, on_demand},
    preflight::PreflightReport,
    report::Logs,
    store,
};

/// Writes the archive to `path`, which must not exist. Returns the nodes whose logs could not be collected.
pub async fn write_diagnostics(session: &Session, path: &Path) -> Result<Vec<NodeName>> {
    store::check_path_is_new(path)?;
    let cluster = session.cluster();
    let Observation { facts, hosts, .. } = session.observe().await?;
    let redactor = session.create_redactor();
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let mut add_file = |name: &str, text: String| {
        let text = redactor.redact_message(&text);
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(facts.now.as_second().unsigned_abs());
        archive.append_data(&mut header, format!("{}/{name}", cluster.name), text.as_bytes())
    };
    let preflight = PreflightReport::evaluate(cluster, &facts);
    add_file(
        "status.json",
        format!(
            "{:#}",
            json!({ "kprov": env!("CARGO_PKG_VERSION"), "status": cluster::evaluate_health(cluster, &facts)? })
        ),
    )?;
    add_file(
        "preflight.json",
        format!("{:#}", json!({ "error": preflight.blocking_error, "findings": preflight.results })),
    )?;
    add_file("certificates.json", format!("{:#}", json!(cluster::list_certificates(&facts))))?;
    if let Some(run_id) = store::journal::find_latest_shareable_run(&cluster.name)
        && let Ok(report) = results::read_report(Some(&run_id), None, None).await
    {
        add_file("last-run.json", format!("{:#}", json!(report.to_document(Logs::Include))))?;
    }
    let mut unreachable_nodes: Vec<_> =
        cluster.nodes.keys().filter(|name| !hosts.contains_key(*name)).cloned().collect();
    let mut node_diagnostics = stream::iter(&hosts)
        .map(async |(name, host)| (name, on_demand::collect_diagnostics(&*host.shell()).await))
        .buffered(16);
    while let Some((name, diagnostics)) = node_diagnostics.next().await {
        let facts_text = facts
            .machine(name)
            .map(|machine| format!("{:#?}", (&machine.system, &machine.record, &machine.units)));
        add_file(&format!("{name}/facts.txt"), facts_text.unwrap_or_default())?;
        for (file, text) in
            diagnostics.inspect_err(|_| unreachable_nodes.push(name.clone())).unwrap_or_default()
        {
            add_file(&format!("{name}/{file}"), remove_mask_ids(&Redactor::default().redact_text(&text)))?;
        }
    }
    store::create_private(path, archive.into_inner()?.finish()?)?;
    Ok(unreachable_nodes)
}
