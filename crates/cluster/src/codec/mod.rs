//! Turns the operators that DataFusion and Ballista do not know into bytes, and back.

mod gaps;

use std::any::Any;
use std::sync::{Arc, LazyLock};

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{
    DataFusionError, Result, internal_datafusion_err, plan_datafusion_err, plan_err,
};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{FunctionRegistry, SessionState, TaskContext};
use datafusion::logical_expr::ScalarUDF;
use datafusion::physical_plan::execution_plan::replace_children_if_necessary;
use datafusion_proto::physical_plan::{
    AsExecutionPlan, PhysicalExtensionCodec, PhysicalPlanDecodeContext,
    PhysicalProtoConverterExtension, from_proto, to_proto,
};
use datafusion_proto::protobuf::{self, PhysicalPlanNode};
use manylane::Session;
use manylane::cluster::{self as engine, PortableScan};
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Plan;
use crate::operators::{PartsExec, SealedExec, SettledExec, SharesExec, seal, without_inputs};
use crate::settings::plain_session;
pub use gaps::sendable;

/// An operator, without its inputs. What is manylane's is in JSON.
#[derive(Message)]
struct Node {
    #[prost(oneof = "Kind", tags = "1, 2, 3, 4, 5")]
    kind: Option<Kind>,
    #[prost(bytes, tag = "6")]
    details: Vec<u8>,
}

#[derive(prost::Oneof)]
enum Kind {
    #[prost(bytes, tag = "1")]
    Ballista(Vec<u8>),
    /// With empty inputs in place of its own.
    #[prost(message, tag = "2")]
    Settled(Box<PhysicalPlanNode>),
    #[prost(message, tag = "3")]
    Scan(Box<protobuf::FileScanExecConf>),
    #[prost(message, tag = "4")]
    Shares(protobuf::Schema),
    #[prost(message, tag = "5")]
    Sealed(Box<PhysicalPlanNode>),
}

#[derive(Debug, Default)]
pub struct Codec(BallistaPhysicalExtensionCodec);

/// The state of `session`, with every function that a plan may name.
pub fn decoding_state(session: &Session) -> Result<SessionState> {
    let mut state = session.context().state();
    for function in engine::unlisted_functions() {
        state.register_udf(function)?;
    }
    Ok(state)
}

/// A client's plan, as the scheduler takes it.
pub fn encode(plan: &Plan) -> Result<Vec<u8>> {
    let reword = |error: DataFusionError| {
        // DataFusion calls what this codec refuses an error of its own, and prints the whole plan.
        let text = error.message().into_owned();
        let refusal = text.rsplit_once("failed with [").map(|(_, rest)| rest);
        match refusal.and_then(|rest| rest.split_once("]. Plan")) {
            Some((why, _)) => {
                plan_datafusion_err!("{}", why.trim_start_matches("Error during planning: "))
            }
            None => error.context("the query cannot be sent to the cluster"),
        }
    };
    let node = PhysicalPlanNode::try_from_physical_plan(seal(plan)?, &Codec::default());
    Ok(node.map_err(reword)?.encode_to_vec())
}

fn broken(error: impl std::fmt::Display) -> DataFusionError {
    internal_datafusion_err!("an operator cannot be sent or received: {error}")
}

fn to_json(details: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(details).map_err(broken)
}

fn from_json<T: DeserializeOwned>(details: &[u8]) -> Result<T> {
    serde_json::from_slice(details).map_err(broken)
}

impl PhysicalExtensionCodec for Codec {
    fn try_encode(
        &self,
        plan: Plan,
        out: &mut Vec<u8>,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<()> {
        let source = plan.downcast_ref().map(DataSourceExec::data_source);
        let scan = source.and_then(|source| source.downcast_ref::<FileScanConfig>());
        let (kind, details) = if let Some(settled) = plan.downcast_ref::<SettledExec>() {
            let alone = without_inputs(&settled.inner)?;
            let mut node = PhysicalPlanNode::try_from_physical_plan(alone, self)?;
            gaps::restore_ignore_nulls(&settled.inner, &mut node)?;
            (Some(Kind::Settled(Box::new(node))), Vec::new())
        } else if let Some(sealed) = plan.downcast_ref::<SealedExec>() {
            let body = PhysicalPlanNode::try_from_physical_plan(sealed.body.clone(), self)?;
            (
                Some(Kind::Sealed(Box::new(body))),
                to_json(&sealed.are_whole)?,
            )
        } else if let Some(shares) = plan.downcast_ref::<SharesExec>() {
            (
                Some(Kind::Shares(plan.schema().try_into()?)),
                to_json(&shares.series)?,
            )
        } else if let Some(parts) = plan.downcast_ref::<PartsExec>() {
            (None, to_json(&parts.writer)?)
        } else if let Some((scan, own)) =
            scan.and_then(|scan| Some((scan, PortableScan::of(scan)?)))
        {
            let scan = to_proto::serialize_file_scan_config(scan, self, converter)?;
            (Some(Kind::Scan(Box::new(scan))), to_json(&own)?)
        } else {
            let (mut bytes, name) = (Vec::new(), plan.name().to_owned());
            (self.0.try_encode(plan, &mut bytes, converter))
                .map_err(|_| plan_datafusion_err!("a cluster cannot run the operator {name}"))?;
            (Some(Kind::Ballista(bytes)), Vec::new())
        };
        Node { kind, details }.encode(out).map_err(broken)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let Node { kind, details } = Node::decode(bytes).map_err(broken)?;
        let input = || {
            inputs
                .first()
                .cloned()
                .ok_or_else(|| broken("it has no input"))
        };
        Ok(match kind {
            Some(Kind::Ballista(bytes)) => self.0.try_decode(&bytes, inputs, context, converter)?,
            Some(Kind::Settled(alone)) => {
                let inner = replace_children_if_necessary(
                    alone.try_into_physical_plan(context, self)?,
                    inputs.to_vec(),
                )?;
                Arc::new(SettledExec::new(inner))
            }
            Some(Kind::Sealed(body)) => {
                let body = body.try_into_physical_plan(context, self)?;
                Arc::new(SealedExec::new(
                    body,
                    from_json(&details)?,
                    inputs.to_vec(),
                )?)
            }
            Some(Kind::Scan(scan)) => {
                let url = datafusion::execution::object_store::ObjectStoreUrl::parse(
                    &scan.object_store_url,
                )?;
                let (schema, store) = (
                    from_proto::parse_table_schema_from_proto(&scan)?,
                    context.runtime_env().object_store(url)?,
                );
                let source = from_json::<PortableScan>(&details)?.source(schema, &store)?;
                let context = PhysicalPlanDecodeContext::new(context, self);
                DataSourceExec::from_data_source(from_proto::parse_protobuf_file_scan_config(
                    &scan, &context, converter, source,
                )?)
            }
            Some(Kind::Shares(schema)) => Arc::new(SharesExec::new(
                from_json(&details)?,
                Arc::new((&schema).try_into()?),
                input()?,
            )),
            None => Arc::new(PartsExec::new(input()?, from_json(&details)?)),
        })
    }

    /// A function travels as its name, so it must be the one that every process has under that name.
    fn try_encode_udf(&self, function: &ScalarUDF, _: &mut Vec<u8>) -> Result<()> {
        static KNOWN: LazyLock<Option<SessionState>> =
            LazyLock::new(|| decoding_state(&plain_session().ok()?).ok());
        let kind = |function: &ScalarUDF| Any::type_id(&**function.inner());
        match KNOWN
            .as_ref()
            .and_then(|state| state.udf(function.name()).ok())
        {
            Some(known) if kind(&known) == kind(function) => Ok(()),
            _ => plan_err!(
                "executors do not have the function {}, and its body cannot stand in for this call, whose \
                 arguments are random or would be repeated too often; compute them in a subquery",
                function.name()
            ),
        }
    }
}
