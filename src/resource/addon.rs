//! The desired state of add-ons.

use std::time::Duration;

use super::chart::Chart;
use crate::{
    k8s::set::ObjectSet,
    model::{AddonName, Digest},
};

/// The desired state of one add-on.
#[derive(Clone, Debug)]
pub struct Addon {
    pub name: AddonName,
    pub after: Vec<AddonName>,
    pub timeout: Duration,
    pub source: AddonSource,
    /// See [`ApplyEnvironment`](crate::k8s::rejection::ApplyEnvironment).
    pub installs_crds_at_run_time: bool,
}

#[derive(Clone, Debug)]
pub enum AddonSource {
    Objects(ObjectSet),
    Chart(Chart),
}

/// The download location of a manifest or a chart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RemoteSource {
    Url(String),
    Chart { repository: String, name: String, version: String },
    Oci { reference: String, version: String },
}

impl RemoteSource {
    /// The identifier in lock files and bundles. It omits URL credentials, and replaces the query with its digest.
    pub fn to_key(&self) -> String {
        let sanitize_url = |text: &str| {
            let Ok(url) = url::Url::parse(text) else { return text.to_owned() };
            let query = url
                .query()
                .map(|query| format!("?{}", Digest::compute(query).to_short_hex()))
                .unwrap_or_default();
            format!("{}://{}{query}", url.scheme(), &url[url::Position::BeforeHost..url::Position::AfterPath])
        };
        match self {
            Self::Url(url) => sanitize_url(url),
            Self::Chart { repository, name, version } => {
                format!("{name} {version} from {}", sanitize_url(repository))
            }
            Self::Oci { reference, version } => format!("oci://{reference}:{version}"),
        }
    }
}
