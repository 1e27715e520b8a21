//! Turns the operators that DataFusion and Ballista do not know into bytes, and back.

use std::any::Any;
use std::sync::{Arc, LazyLock};

use ballista_core::serde::BallistaPhysicalExtensionCodec;
use datafusion::common::{
    DataFusionError, Result, internal_datafusion_err, plan_datafusion_err, plan_err,
};
use datafusion::datasource::physical_plan::FileScanConfig;
use datafusion::datasource::source::DataSourceExec;
use datafusion::execution::{FunctionRegistry, SessionState, TaskContext};
use datafusion::logical_expr::{AggregateUDF, ScalarUDF};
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

use crate::common::Plan;
use crate::operators::{DistributedExec, PartitionedSeriesExec, PartsExec};
use crate::settings::plain_session;
use crate::upstream::lossy_plan_format;
use crate::upstream::reoptimised_stages::{OpaqueStageExec, without_inputs, wrap_stages};

/// An operator, without its inputs. What is manylane's is in JSON.
#[derive(Message)]
struct OperatorMessage {
    #[prost(oneof = "OperatorKind", tags = "1, 2, 3, 4, 5")]
    kind: Option<OperatorKind>,
    #[prost(bytes, tag = "6")]
    details: Vec<u8>,
}

#[derive(prost::Oneof)]
enum OperatorKind {
    #[prost(bytes, tag = "1")]
    Ballista(Vec<u8>),
    /// With empty inputs in place of its own.
    #[prost(message, tag = "2")]
    Distributed(Box<PhysicalPlanNode>),
    #[prost(message, tag = "3")]
    Scan(Box<protobuf::FileScanExecConf>),
    #[prost(message, tag = "4")]
    Series(protobuf::Schema),
    #[prost(message, tag = "5")]
    OpaqueStage(Box<PhysicalPlanNode>),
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
    let stages = wrap_stages(&engine::release_scans(plan.clone())?)?;
    let node = PhysicalPlanNode::try_from_physical_plan(stages, &Codec::default());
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
        let (kind, details) = if let Some(distributed) = plan.downcast_ref::<DistributedExec>() {
            let alone = without_inputs(&distributed.inner)?;
            let mut node = PhysicalPlanNode::try_from_physical_plan(alone, self)?;
            lossy_plan_format::restore_ignore_nulls(&distributed.inner, &mut node)?;
            (Some(OperatorKind::Distributed(Box::new(node))), Vec::new())
        } else if let Some(opaque) = plan.downcast_ref::<OpaqueStageExec>() {
            let body = PhysicalPlanNode::try_from_physical_plan(opaque.body.clone(), self)?;
            (
                Some(OperatorKind::OpaqueStage(Box::new(body))),
                to_json(&opaque.are_whole)?,
            )
        } else if let Some(series) = plan.downcast_ref::<PartitionedSeriesExec>() {
            (
                Some(OperatorKind::Series(plan.schema().try_into()?)),
                to_json(&series.series)?,
            )
        } else if let Some(parts) = plan.downcast_ref::<PartsExec>() {
            (None, to_json(&parts.writer)?)
        } else if let Some((scan, own)) =
            scan.and_then(|scan| Some((scan, PortableScan::of(scan)?)))
        {
            let scan = to_proto::serialize_file_scan_config(scan, self, converter)?;
            (Some(OperatorKind::Scan(Box::new(scan))), to_json(&own)?)
        } else {
            let (mut bytes, name) = (Vec::new(), plan.name().to_owned());
            (self.0.try_encode(plan, &mut bytes, converter))
                .map_err(|_| plan_datafusion_err!("a cluster cannot run the operator {name}"))?;
            (Some(OperatorKind::Ballista(bytes)), Vec::new())
        };
        OperatorMessage { kind, details }
            .encode(out)
            .map_err(broken)
    }

    fn try_decode(
        &self,
        bytes: &[u8],
        inputs: &[Plan],
        context: &TaskContext,
        converter: &dyn PhysicalProtoConverterExtension,
    ) -> Result<Plan> {
        let OperatorMessage { kind, details } = OperatorMessage::decode(bytes).map_err(broken)?;
        let input = || {
            inputs
                .first()
                .cloned()
                .ok_or_else(|| broken("it has no input"))
        };
        Ok(match kind {
            Some(OperatorKind::Ballista(bytes)) => {
                self.0.try_decode(&bytes, inputs, context, converter)?
            }
            Some(OperatorKind::Distributed(alone)) => {
                let inner = replace_children_if_necessary(
                    alone.try_into_physical_plan(context, self)?,
                    inputs.to_vec(),
                )?;
                Arc::new(DistributedExec::new(inner))
            }
            Some(OperatorKind::OpaqueStage(body)) => {
                let body = body.try_into_physical_plan(context, self)?;
                Arc::new(OpaqueStageExec::new(
                    body,
                    from_json(&details)?,
                    inputs.to_vec(),
                )?)
            }
            Some(OperatorKind::Scan(scan)) => {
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
            Some(OperatorKind::Series(schema)) => Arc::new(PartitionedSeriesExec::new(
                from_json(&details)?,
                Arc::new((&schema).try_into()?),
                input()?,
            )),
            None => Arc::new(PartsExec::new(input()?, from_json(&details)?)),
        })
    }

    /// An aggregate without bytes is the session's of that name.
    fn try_encode_udaf(&self, function: &AggregateUDF, out: &mut Vec<u8>) -> Result<()> {
        let exact = engine::exact_aggregates();
        out.extend(
            (0..)
                .zip(exact)
                .find(|(_, own)| **own == *function)
                .map(|(at, _): (u8, _)| at),
        );
        Ok(())
    }

    fn try_decode_udaf(&self, name: &str, bytes: &[u8]) -> Result<Arc<AggregateUDF>> {
        let exact = engine::exact_aggregates();
        let found = bytes.first().and_then(|&at| exact.get(usize::from(at)));
        (found.cloned())
            .ok_or_else(|| plan_datafusion_err!("executors do not have the aggregate {name}"))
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
