//! `kprov schema`: the JSON Schemas of the inventory, and of the documents that `--json` prints.

use clap::builder::PossibleValuesParser;
use schemars::{JsonSchema, Schema, SchemaGenerator, generate::SchemaSettings};
use serde_json::{Value, json};

use super::{
    command::CommandResult,
    documents,
    exec::ExecDocument,
    exit,
    import::ImportDocument,
    json::{Envelope, ErrorDocument, NoResults},
    render,
};
use crate::{
    commands::credentials::CredentialList,
    health::{EtcdReport, cluster::ClusterHealth},
    inventory::Document,
    lab::LabStatus,
    plan::SavedPlan,
    report::ResultDocument,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print the schema of this `--json` document instead, or of all of them
    #[arg(value_parser = PossibleValuesParser::new(DOCUMENTS.iter().map(|(name, _)| *name).chain([ALL])))]
    document: Option<String>,
}

const ALL: &str = "all";
const ERROR: &str = "error";

type SchemaFn = fn(&mut SchemaGenerator) -> Schema;

const DOCUMENTS: [(&str, SchemaFn); 23] = [
    (ERROR, ErrorDocument::json_schema),
    ("run", ResultDocument::json_schema),
    ("exec", ExecDocument::json_schema),
    ("detach", Envelope::<documents::DetachedRun>::json_schema),
    ("runs", Envelope::<documents::RunList>::json_schema),
    ("logs", Envelope::<documents::RunLog>::json_schema),
    ("validate", Envelope::<documents::Validation>::json_schema),
    ("import", Envelope::<ImportDocument>::json_schema),
    ("check", Envelope::<documents::Preflight>::json_schema),
    ("plan", Envelope::<SavedPlan>::json_schema),
    ("status", Envelope::<ClusterHealth>::json_schema),
    ("etcd", Envelope::<EtcdReport>::json_schema),
    ("certs", Envelope::<documents::CertificateList>::json_schema),
    ("credentials", Envelope::<CredentialList>::json_schema),
    ("backup", Envelope::<documents::SavedBackup>::json_schema),
    ("diagnose", Envelope::<documents::Diagnostics>::json_schema),
    ("bundle", Envelope::<documents::WrittenBundle>::json_schema),
    ("tool", Envelope::<documents::ToolOutput>::json_schema),
    ("files", Envelope::<documents::WrittenFiles>::json_schema),
    ("completions", Envelope::<documents::Completions>::json_schema),
    ("lab", Envelope::<LabStatus>::json_schema),
    ("agent", Envelope::<documents::ListeningAgent>::json_schema),
    ("empty", Envelope::<NoResults>::json_schema),
];

pub fn run(args: &Args) -> CommandResult {
    match &args.document {
        // Draft 7 is the newest JSON Schema version that most editors support.
        None => {
            render::print_json(&SchemaSettings::draft07().into_generator().into_root_schema_for::<Document>())
        }
        Some(name) => render::print_json(&build_output_schema(name)),
    }
    Ok(exit::SUCCESS)
}

/// Returns the schema that accepts the document `selected`, and the error document that any command may print.
fn build_output_schema(selected: &str) -> Value {
    let mut generator = SchemaSettings::draft2020_12().for_serialize().into_generator();
    let mut references = Vec::new();
    for (name, build_schema) in DOCUMENTS {
        if [ALL, name].contains(&selected) || name == ERROR {
            let mut schema = build_schema(&mut generator);
            // The description of a generic envelope would be the same for most documents.
            schema.remove("description");
            generator.definitions_mut().insert(name.into(), schema.to_value());
            references.push(json!({ "$ref": format!("#/$defs/{name}") }));
        }
    }
    json!({
        "$schema": generator.settings().meta_schema,
        "title": "The output of kprov --json",
        "anyOf": references,
        "$defs": generator.take_definitions(true),
    })
}
