//! etcd's membership and maintenance calls, through its JSON gateway.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::Range, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};

use futures::future::BoxFuture;
use hyper::Method;
use serde_json::{Value, json};

use super::https::{Client, HttpResponse, REQUEST_TIMEOUT};
use crate::{
    k8s::object::get_array_items,
    model::{Context, Error, ErrorKind, Result},
    state::{Alarm, Member, MemberId, MemberStatus, ServiceHealth},
};

pub const CLIENT_PORT: u16 = 2379;
/// The loopback port that serves `/health` and `/metrics` without TLS, so both work with expired
/// certificates.
pub const METRICS_PORT: u16 = 2381;
/// The timeout for compaction and defragmentation, which may rewrite the whole database.
const MAINTENANCE_TIMEOUT: Duration = Duration::from_secs(600);

/// The number of entries in one read. Each may have 1.5 MiB, and all must fit in one response.
const PAGE_SIZE: u32 = 100;

/// The URL at which other members reach the member on `address`.
pub fn format_peer_url(address: Ipv4Addr) -> String {
    format!("https://{address}:2380")
}

/// A change to the whole etcd cluster, which any voter accepts. Only the leader transfers leadership.
#[derive(Clone, Debug)]
pub enum EtcdChange {
    AddLearner(Ipv4Addr),
    Promote(MemberId),
    Remove(MemberId),
    TransferLeadership(MemberId),
    Disarm(Alarm),
    /// Discards the history before this revision.
    Compact(u64),
}

/// Consecutive keys with their values, and whether more follow.
pub struct EntryPage {
    pub entries: Vec<(String, Vec<u8>)>,
    pub has_more: bool,
}

/// The API of one etcd member. Every error is transient, because etcd rejects requests for a few seconds after
/// each change.
pub trait EtcdApi: Send + Sync {
    /// Returns `None` if the member serves linearizable reads, even under a NOSPACE alarm, or else the reason
    /// that it reports.
    fn check_health(&self) -> BoxFuture<'_, Result<Option<String>>>;
    fn get_status(&self) -> BoxFuture<'_, Result<MemberStatus>>;
    /// Requires quorum. Each returned member has `ServiceHealth::Unknown`.
    fn list_members(&self) -> BoxFuture<'_, Result<Vec<Member>>>;
    fn list_alarms(&self) -> BoxFuture<'_, Result<Vec<Alarm>>>;
    fn apply_change<'a>(&'a self, change: &'a EtcdChange) -> BoxFuture<'a, Result<()>>;
    /// Defragments the member's database. The member serves no requests meanwhile.
    fn defragment(&self) -> BoxFuture<'_, Result<()>>;
    /// Reads the first entries whose key is in `range`. Requires quorum.
    fn read_entries<'a>(&'a self, range: &'a Range<String>) -> BoxFuture<'a, Result<EntryPage>>;
}

/// A client for the etcd cluster that tries each member in order until a request succeeds.
pub struct EtcdClient {
    /// The members on nodes that kprov has reached.
    pub members: BTreeMap<Ipv4Addr, Arc<dyn EtcdApi>>,
}

impl EtcdClient {
    pub async fn list_members(&self) -> Result<Vec<Member>> {
        self.call_any_member(|member| member.list_members()).await
    }

    pub async fn list_alarms(&self) -> Result<Vec<Alarm>> {
        self.call_any_member(|member| member.list_alarms()).await
    }

    pub async fn apply_change(&self, change: EtcdChange) -> Result<()> {
        self.call_any_member(|member| member.apply_change(&change)).await
    }

    pub async fn read_entries(&self, range: &Range<String>) -> Result<EntryPage> {
        self.call_any_member(|member| member.read_entries(range)).await
    }

    async fn call_any_member<'a, T>(
        &'a self,
        call: impl Fn(&'a dyn EtcdApi) -> BoxFuture<'a, Result<T>>,
    ) -> Result<T> {
        let mut errors = Vec::new();
        for (address, member) in &self.members {
            match call(&**member).await {
                Ok(value) => return Ok(value),
                Err(error) => errors.push(format!("{address}: {error}")),
            }
        }
        let fix = "run `kprov status`, and bring back the members that are down; if most are lost for good, run `kprov restore`";
        let error = Error::new("etcd has no quorum, or rejected the request", fix);
        Err(error.with_kind(ErrorKind::EtcdUnavailable).with_detail(errors.join("\n")).into_transient())
    }
}

/// Implements [`EtcdApi`] with requests to one member's JSON gateway.
pub struct EtcdGateway {
    pub client: Client,
    /// The client for [`METRICS_PORT`]. `None` for a member that is reached through another node.
    pub metrics_client: Option<Client>,
}

impl EtcdGateway {
    async fn send_request(&self, path: &str, body: Value, timeout: Duration) -> Result<Value> {
        let path = format!("/v3/{path}");
        let response = self
            .client
            .send_with_timeout(Method::POST, &path, Some(("application/json", &body)), timeout)
            .await?;
        // Code 11 is gRPC's OutOfRange. Of these calls, only compacting an already compacted revision returns it.
        if response.status.is_success() || response.body["code"] == 11 {
            return Ok(response.body);
        }
        let error =
            Error::new(format!("etcd refused {path}"), "run `journalctl -u etcd` on the member's node");
        Err(error
            .with_kind(ErrorKind::EtcdUnavailable)
            .with_detail(response.error_message())
            .into_transient())
    }

    /// Reads `path` from the metrics port or, if that does not respond, from the client port, which serves the
    /// same paths. Kubespray's members have no metrics port.
    async fn get_page(&self, path: &str) -> Result<HttpResponse> {
        let Some(metrics_client) = &self.metrics_client else {
            return self.client.send(Method::GET, path, None).await;
        };
        match metrics_client.send(Method::GET, path, None).await {
            Err(error) if error.kind != ErrorKind::Timeout => {
                self.client.send(Method::GET, path, None).await.map_err(|_| error)
            }
            result => result,
        }
    }
}

/// The gateway writes 64-bit integers as strings, and omits zeros.
fn parse_integer(value: &Value) -> u64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or_default()
}

fn parse_member(member: &Value) -> Member {
    Member {
        id: MemberId(parse_integer(&member["ID"])),
        name: member["name"].as_str().unwrap_or_default().into(),
        address: member["peerURLs"][0]
            .as_str()
            .and_then(|url| url::Url::parse(url).ok()?.host_str()?.parse().ok()),
        has_started: !get_array_items(&member["clientURLs"]).is_empty(),
        is_learner: member["isLearner"] == true,
        health: ServiceHealth::Unknown("it was not probed".into()),
    }
}

impl EtcdApi for EtcdGateway {
    fn check_health(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(async {
            let response = self.get_page("/health?exclude=NOSPACE").await?;
            let reason =
                || response.body["reason"].as_str().map_or_else(|| response.error_message(), Into::into);
            Ok((!response.status.is_success()).then(reason))
        })
    }

    fn get_status(&self) -> BoxFuture<'_, Result<MemberStatus>> {
        Box::pin(async {
            // The quota comes from the metrics, because the status omits it before etcd 3.6.
            let (status, metrics) = tokio::try_join!(
                self.send_request("maintenance/status", json!({}), REQUEST_TIMEOUT),
                self.get_page("/metrics")
            )?;
            let quota = metrics.get_metric("etcd_server_quota_backend_bytes").ok_or_else(|| {
                Error::new("etcd's metrics have no quota", "run `journalctl -u etcd` on the member's node")
                    .into_transient()
            })?;
            Ok(MemberStatus {
                is_leader: status["leader"] == status["header"]["member_id"],
                revision: parse_integer(&status["header"]["revision"]),
                size_bytes: parse_integer(&status["dbSize"]),
                in_use_bytes: parse_integer(&status["dbSizeInUse"]),
                // A negative value turns the quota off.
                quota_bytes: if quota > 0.0 { quota as u64 } else { u64::MAX },
            })
        })
    }

    fn list_members(&self) -> BoxFuture<'_, Result<Vec<Member>>> {
        Box::pin(async {
            let response = self
                .send_request("cluster/member/list", json!({ "linearizable": true }), REQUEST_TIMEOUT)
                .await?;
            Ok(get_array_items(&response["members"]).iter().map(parse_member).collect())
        })
    }

    fn list_alarms(&self) -> BoxFuture<'_, Result<Vec<Alarm>>> {
        Box::pin(async {
            let response =
                self.send_request("maintenance/alarm", json!({ "action": "GET" }), REQUEST_TIMEOUT).await?;
            let parse_alarm = |alarm: &Value| Alarm {
                member: MemberId(parse_integer(&alarm["memberID"])),
                name: alarm["alarm"].as_str().unwrap_or_default().into(),
            };
            Ok(get_array_items(&response["alarms"]).iter().map(parse_alarm).collect())
        })
    }

    fn apply_change<'a>(&'a self, change: &'a EtcdChange) -> BoxFuture<'a, Result<()>> {
        let format_id = |id: &MemberId| id.0.to_string();
        let (path, body) = match change {
            EtcdChange::AddLearner(address) => {
                ("cluster/member/add", json!({ "peerURLs": [format_peer_url(*address)], "isLearner": true }))
            }
            EtcdChange::Promote(id) => ("cluster/member/promote", json!({ "ID": format_id(id) })),
            EtcdChange::Remove(id) => ("cluster/member/remove", json!({ "ID": format_id(id) })),
            EtcdChange::TransferLeadership(id) => {
                ("maintenance/transfer-leadership", json!({ "targetID": format_id(id) }))
            }
            EtcdChange::Disarm(Alarm { member, name }) => (
                "maintenance/alarm",
                json!({ "action": "DEACTIVATE", "memberID": format_id(member), "alarm": name }),
            ),
            EtcdChange::Compact(revision) => {
                ("kv/compaction", json!({ "revision": revision.to_string(), "physical": true }))
            }
        };
        let timeout =
            if matches!(change, EtcdChange::Compact(_)) { MAINTENANCE_TIMEOUT } else { REQUEST_TIMEOUT };
        Box::pin(async move { self.send_request(path, body, timeout).await.map(drop) })
    }

    fn read_entries<'a>(&'a self, range: &'a Range<String>) -> BoxFuture<'a, Result<EntryPage>> {
        Box::pin(async {
            let [key, range_end] = [&range.start, &range.end].map(|key| BASE64_STANDARD.encode(key));
            let request = json!({ "key": key, "range_end": range_end, "limit": PAGE_SIZE });
            let response = self.send_request("kv/range", request, MAINTENANCE_TIMEOUT).await?;
            let decode = |field: &Value| {
                BASE64_STANDARD
                    .decode(field.as_str().unwrap_or_default())
                    .or_internal_error("etcd sent invalid base64")
            };
            let parse_entry = |entry: &Value| {
                Ok((String::from_utf8_lossy(&decode(&entry["key"])?).into(), decode(&entry["value"])?))
            };
            let entries = get_array_items(&response["kvs"]).iter().map(parse_entry).collect::<Result<_>>()?;
            Ok(EntryPage { entries, has_more: response["more"] == true })
        })
    }

    fn defragment(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.send_request("maintenance/defragment", json!({}), MAINTENANCE_TIMEOUT).await.map(drop)
        })
    }
}
