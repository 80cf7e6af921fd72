//! Deploy requests, and the records that make them idempotent.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    commands::{self, deploy},
    inventory::Cluster,
    model::Result,
};

/// The body of a deploy request.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(rename = "Order")]
pub struct DeployRequest {
    /// Limits the deploy to these nodes, roles or groups.
    pub only: Vec<String>,
    /// The id of an approved plan. The run makes exactly that plan's changes, including disruptive ones, or
    /// fails.
    pub plan: Option<String>,
}

impl DeployRequest {
    /// Resolves `only` against `cluster`. Fails if a selector is invalid.
    pub fn to_deploy_options(&self, cluster: &Cluster) -> Result<deploy::Options> {
        let only =
            (!self.only.is_empty()).then(|| commands::select_nodes(cluster, &self.only)).transpose()?;
        Ok(deploy::Options {
            only,
            approved_plan: self.plan.clone().map(|id| (id, Vec::new())),
            ..Default::default()
        })
    }
}

/// The request that an `Idempotency-Key` was first sent with, and the id of the run that served it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct IdempotencyRecord {
    pub key: String,
    #[serde(rename = "order")]
    pub request: DeployRequest,
    #[serde(rename = "run")]
    pub run_id: String,
}
