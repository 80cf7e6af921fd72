//! etcd's membership, quorum, quota and alarms.

use std::{collections::BTreeMap, net::Ipv4Addr, ops::Range};

use futures::future::BoxFuture;
use kprov::{
    client::etcd::{EntryPage, EtcdApi, EtcdChange},
    model::{Error, Result},
    state::{Alarm, Member, MemberId, MemberStatus, ServiceHealth},
};
use serde_json::Value;

use crate::{
    faults::{CallKind, create_connection_error},
    node::SimulatedNode,
    services::{Behavior, ETCD},
    world::{World, get_node_address, get_node_name, seconds},
};

pub const MIB: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct EtcdData {
    pub cluster: usize,
    pub id: MemberId,
    pub size_bytes: u64,
}

#[derive(Clone)]
pub struct EtcdMember {
    pub id: MemberId,
    pub node: String,
    pub is_learner: bool,
    pub has_started: bool,
}

#[derive(Clone, Default)]
pub struct EtcdCluster {
    pub token: String,
    pub members: Vec<EtcdMember>,
    pub has_alarm: bool,
    /// The size of the old revisions, which a compaction frees.
    pub history_bytes: u64,
    /// The Kubernetes objects, by kind and name.
    pub objects: BTreeMap<(String, String), Value>,
}

impl EtcdCluster {
    pub fn list_voters(&self) -> impl Iterator<Item = &EtcdMember> {
        self.members.iter().filter(|member| !member.is_learner)
    }

    pub fn get_in_use_bytes(&self) -> u64 {
        2 * MIB + self.history_bytes
    }
}

impl World {
    pub fn add_member(&mut self, cluster: usize, node: &str, is_learner: bool) {
        self.next_member_id += 1;
        let member = EtcdMember {
            id: MemberId(self.next_member_id),
            node: node.into(),
            is_learner,
            has_started: false,
        };
        self.etcd_clusters[cluster].members.push(member);
    }

    /// Returns the index of the cluster with `token`. If none exists, creates one from `template` with the
    /// voters in `initial_cluster`.
    pub fn find_or_create_cluster(
        &mut self,
        token: &str,
        initial_cluster: &str,
        template: EtcdCluster,
    ) -> usize {
        if let Some(index) = self.etcd_clusters.iter().position(|cluster| cluster.token == token) {
            return index;
        }
        self.etcd_clusters.push(EtcdCluster { token: token.into(), members: Vec::new(), ..template });
        let index = self.etcd_clusters.len() - 1;
        initial_cluster
            .split(',')
            .for_each(|entry| self.add_member(index, entry.split('=').next().unwrap(), false));
        index
    }

    /// Joins the starting etcd process on `name` to its cluster. Returns `false` if the process must exit.
    pub fn join_etcd(&mut self, name: &str) -> bool {
        let machine = &self.machines[name];
        if let Some(data) = machine.etcd_data {
            let member =
                self.etcd_clusters[data.cluster].members.iter_mut().find(|member| member.id == data.id);
            return member.map(|member| member.has_started = true).is_some();
        }
        if machine.files.contains_key("/var/lib/kprov/parts/etcd.json") {
            return false;
        }
        let settings = machine.read_file("/var/lib/kprov/etcd-join.env").to_owned();
        let get_setting = |key: &str| {
            settings.lines().find_map(|line| line.strip_prefix(&format!("ETCD_INITIAL_CLUSTER{key}=")))
        };
        let index = match (get_setting("_STATE"), get_setting("_TOKEN"), get_setting("")) {
            (Some("new"), Some(token), Some(members)) => {
                self.find_or_create_cluster(token, members, EtcdCluster::default())
            }
            (Some("existing"), ..) => self.etcd_clusters.len() - 1,
            _ => return false,
        };
        let cluster = &mut self.etcd_clusters[index];
        let size_bytes = cluster.get_in_use_bytes();
        let Some(member) =
            cluster.members.iter_mut().find(|member| member.node == name && !member.has_started)
        else {
            return false;
        };
        member.has_started = true;
        let data = EtcdData { cluster: index, id: member.id, size_bytes };
        self.get_or_create_machine(name).etcd_data = Some(data);
        true
    }

    fn is_member_up(&self, member: &EtcdMember) -> bool {
        self.is_working(&member.node, ETCD)
            && self.machines[&member.node].etcd_data.is_some_and(|data| data.id == member.id)
    }

    /// Whether a majority of voters is up and connected, not counting the one on `excluded`.
    pub fn has_quorum(&self, cluster: usize, excluded: Option<&str>) -> bool {
        let voters = || self.etcd_clusters[cluster].list_voters();
        let is_connected =
            |voter: &EtcdMember| voters().count() == 1 || self.machines[&voter.node].has_network();
        let available_voters = voters().filter(|voter| {
            Some(voter.node.as_str()) != excluded && self.is_member_up(voter) && is_connected(voter)
        });
        2 * available_voters.count() > voters().count()
    }

    pub fn find_member(&self, name: &str) -> Option<(usize, &EtcdMember)> {
        let data = self.machines.get(name)?.etcd_data?;
        Some((
            data.cluster,
            self.etcd_clusters[data.cluster].members.iter().find(|member| member.id == data.id)?,
        ))
    }

    pub fn is_etcd_serving(&self, name: &str) -> bool {
        self.find_member(name).is_some_and(|(cluster, member)| {
            let is_connected =
                self.machines[name].has_network() || self.etcd_clusters[cluster].list_voters().count() == 1;
            !member.is_learner && self.is_member_up(member) && is_connected && self.has_quorum(cluster, None)
        })
    }

    pub fn get_quota_bytes(&self, name: &str) -> u64 {
        let flags = self.machines[name].get_process(ETCD).map_or("", |process| &process.unit_text);
        let quota_text =
            flags.split("--quota-backend-bytes=").nth(1).and_then(|rest| rest.split_whitespace().next());
        quota_text.map_or(2048 * MIB, |quota_text| quota_text.parse().unwrap())
    }

    /// Grows each database to `percent` of the smallest quota. At 100, raises the newest cluster's NOSPACE
    /// alarm.
    pub fn fill_etcd(&mut self, percent: u64) {
        let names: Vec<_> = self.machines.keys().filter(|name| self.is_etcd_serving(name)).cloned().collect();
        let Some(quota) = names.iter().map(|name| self.get_quota_bytes(name)).min() else { return };
        self.log(format!("etcd fills to {percent}% of its quota"));
        let size_bytes = quota / 100 * percent;
        self.machines
            .values_mut()
            .filter_map(|machine| machine.etcd_data.as_mut())
            .for_each(|data| data.size_bytes = size_bytes);
        if percent >= 100 {
            let cluster = self.etcd_clusters.last_mut().unwrap();
            (cluster.has_alarm, cluster.history_bytes) = (true, size_bytes - 2 * MIB);
        }
    }

    fn apply_etcd_change(&mut self, index: usize, change: &EtcdChange) -> Result<()> {
        let cluster = &self.etcd_clusters[index];
        let find_member = |id| {
            cluster
                .members
                .iter()
                .position(|member| member.id == id)
                .ok_or_else(|| create_etcd_error("member not found"))
        };
        match *change {
            EtcdChange::AddLearner(address) => {
                if cluster
                    .members
                    .iter()
                    .any(|member| member.is_learner || member.node == get_node_name(address))
                {
                    return Err(create_etcd_error("too many learners, or the peer exists"));
                }
                if !cluster.members.iter().all(|member| self.is_etcd_serving(&member.node)) {
                    return Err(create_etcd_error("unhealthy cluster"));
                }
                self.add_member(index, &get_node_name(address), true);
            }
            EtcdChange::Promote(id) => {
                let member_index = find_member(id)?;
                let learner = &cluster.members[member_index];
                if !self.is_member_up(learner) || !self.machines[&learner.node].has_network() {
                    return Err(create_etcd_error("the learner is not in sync"));
                }
                self.etcd_clusters[index].members[member_index].is_learner = false;
            }
            EtcdChange::Remove(id) => {
                let member_index = find_member(id)?;
                let node = self.etcd_clusters[index].members.remove(member_index).node;
                self.check_quorum_remains(index, &format!("removing the member on {node}"));
                let machine = self.get_or_create_machine(&node);
                let has_member_data = machine.etcd_data.is_some_and(|data| data.id == id);
                if let Some(process) = machine
                    .units
                    .get_mut(ETCD)
                    .and_then(|unit| unit.process.as_mut())
                    .filter(|_| has_member_data)
                {
                    process.behavior = Behavior::Crashes;
                }
            }
            EtcdChange::TransferLeadership(_) => {}
            EtcdChange::Disarm(_) => self.etcd_clusters[index].has_alarm = false,
            EtcdChange::Compact(_) => self.etcd_clusters[index].history_bytes = 0,
        }
        self.log(format!("etcd: {change:?}"));
        Ok(())
    }
}

fn create_etcd_error(reason: &str) -> Error {
    Error::new(reason, "try again").into_transient()
}

pub struct SimulatedMember {
    /// The node that kprov connects through.
    pub gateway: SimulatedNode,
    pub peer: Option<Ipv4Addr>,
}

impl SimulatedMember {
    /// Calls `handler` with the member's node name, or fails if its etcd process is unreachable.
    async fn call<T>(
        &self,
        call: CallKind,
        handler: impl FnOnce(&mut World, &str) -> Result<T>,
    ) -> Result<T> {
        let name = self.peer.map_or_else(|| self.gateway.name.clone(), get_node_name);
        let handler = |world: &mut World| {
            let is_routed = self.peer.is_none() || world.get_or_create_machine(&name).has_network();
            if is_routed && world.is_alive(&name, ETCD) {
                handler(world, &name)
            } else {
                Err(create_connection_error(&name))
            }
        };
        self.gateway.call(call, handler).await
    }

    /// Calls `handler` with the cluster's index, or fails unless the member is a voter in a quorum.
    async fn call_with_quorum<T>(
        &self,
        call: CallKind,
        handler: impl FnOnce(&mut World, usize) -> Result<T>,
    ) -> Result<T> {
        let handler = |world: &mut World, name: &str| match world.machines[name].etcd_data {
            Some(data) if world.is_etcd_serving(name) => handler(world, data.cluster),
            _ => Err(create_etcd_error("no leader")),
        };
        self.call(call, handler).await
    }
}

impl EtcdApi for SimulatedMember {
    fn check_health(&self) -> BoxFuture<'_, Result<Option<String>>> {
        Box::pin(self.call(CallKind::EtcdHealth, |world, name| {
            Ok((!world.is_etcd_serving(name)).then(|| "RAFT NO LEADER".into()))
        }))
    }

    fn get_status(&self) -> BoxFuture<'_, Result<MemberStatus>> {
        Box::pin(self.call(CallKind::Read, |world, name| {
            let data = world.machines[name].etcd_data.ok_or_else(|| create_etcd_error("no data"))?;
            let cluster = &world.etcd_clusters[data.cluster];
            let leader = cluster.list_voters().find(|voter| world.is_etcd_serving(&voter.node));
            Ok(MemberStatus {
                is_leader: leader.is_some_and(|leader| leader.id == data.id),
                revision: 1,
                size_bytes: data.size_bytes,
                in_use_bytes: cluster.get_in_use_bytes(),
                quota_bytes: world.get_quota_bytes(name),
            })
        }))
    }

    fn list_members(&self) -> BoxFuture<'_, Result<Vec<Member>>> {
        let convert_member = |member: &EtcdMember| Member {
            id: member.id,
            name: if member.has_started { member.node.clone() } else { String::new() },
            address: Some(get_node_address(&member.node)),
            has_started: member.has_started,
            is_learner: member.is_learner,
            health: ServiceHealth::Unknown(String::new()),
        };
        Box::pin(self.call_with_quorum(CallKind::MemberList, move |world, cluster| {
            Ok(world.etcd_clusters[cluster].members.iter().map(convert_member).collect())
        }))
    }

    fn list_alarms(&self) -> BoxFuture<'_, Result<Vec<Alarm>>> {
        Box::pin(self.call_with_quorum(CallKind::Read, |world, cluster| {
            Ok(world.etcd_clusters[cluster]
                .has_alarm
                .then(|| Alarm { member: MemberId(1), name: "NOSPACE".into() })
                .into_iter()
                .collect())
        }))
    }

    fn apply_change<'a>(&'a self, change: &'a EtcdChange) -> BoxFuture<'a, Result<()>> {
        Box::pin(
            self.call_with_quorum(CallKind::Write, |world, cluster| world.apply_etcd_change(cluster, change)),
        )
    }

    fn read_entries<'a>(&'a self, range: &'a Range<String>) -> BoxFuture<'a, Result<EntryPage>> {
        Box::pin(self.call_with_quorum(CallKind::Read, |world, cluster| {
            let mut secrets =
                world.list_stored_secrets(cluster).into_iter().filter(|(key, _)| range.contains(key));
            Ok(EntryPage { entries: secrets.by_ref().take(2).collect(), has_more: secrets.next().is_some() })
        }))
    }

    fn defragment(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.call(CallKind::Write, |world, name| {
            world.log(format!("{name}: defragment"));
            world.check_server_stop(name, ETCD);
            let mut data = world.machines[name].etcd_data.ok_or_else(|| create_etcd_error("no data"))?;
            data.size_bytes = world.etcd_clusters[data.cluster].get_in_use_bytes();
            let pause_end = world.now + seconds(2);
            let machine = world.get_or_create_machine(name);
            machine.etcd_data = Some(data);
            machine.units.get_mut(ETCD).unwrap().process.as_mut().unwrap().started_at = pause_end;
            Ok(())
        }))
    }
}
