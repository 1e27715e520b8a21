//! A client of the scheduler: Ballista's gRPC service, and manylane's routes beside it.

use std::collections::HashSet;
use std::error::Error;
use std::fmt;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use datafusion::common::{DataFusionError, Result};
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tonic::codegen::Service;
use tonic::codegen::http::{Request, Uri};
use tonic::transport::{Channel, Endpoint};

use crate::report::{RemoteError, TaskReport};
use crate::settings::MAX_MESSAGE_BYTES;

/// For a connection, and for an answer to a ping. So a scheduler that has vanished is noticed within twice this.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A host and a port.
#[derive(Clone, Debug)]
pub struct Address {
    pub host: String,
    pub port: u16,
    uri: Uri,
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let uri: Uri = format!("http://{text}").parse().ok()?;
            let (host, port) = (uri.host()?.to_owned(), uri.port_u16()?);
            Some(Self { host, port, uri })
                .filter(|address| !address.host.is_empty() && !text.contains(['/', '@']))
        };
        parse().ok_or("give a host and a port, as in 10.0.0.1:50050")
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// The answer to `GET /executors`.
#[derive(Debug, Deserialize, Serialize)]
pub struct ClusterInfo {
    /// The scheduler's release. Plans are only understood by the release that made them.
    pub version: String,
    pub executors: Vec<ExecutorInfo>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct ExecutorInfo {
    pub address: String,
    pub threads: usize,
}

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// It connects when it is first used, and again if it must.
#[derive(Clone, Debug)]
pub struct SchedulerClient {
    pub address: Address,
    channel: Arc<OnceLock<Channel>>,
}

impl SchedulerClient {
    pub fn new(address: &Address) -> Self {
        Self {
            address: address.clone(),
            channel: Arc::default(),
        }
    }

    fn channel(&self) -> Channel {
        let connect = || {
            Endpoint::from(self.address.uri.clone())
                .connect_timeout(TIMEOUT)
                .http2_keep_alive_interval(TIMEOUT)
                .keep_alive_timeout(TIMEOUT)
                .connect_lazy()
        };
        self.channel.get_or_init(connect).clone()
    }

    pub fn grpc(&self) -> SchedulerGrpcClient<Channel> {
        SchedulerGrpcClient::new(self.channel())
            .max_encoding_message_size(MAX_MESSAGE_BYTES)
            .max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub async fn cluster_info(&self) -> Result<ClusterInfo> {
        let cluster_info =
            tokio::time::timeout(TIMEOUT, self.get::<ClusterInfo>("/executors")).await;
        let cluster_info = cluster_info.map_err(|error| self.unreachable(&error))??;
        match cluster_info.version == VERSION {
            true => Ok(cluster_info),
            false => Err(RemoteError::of_cluster(format!(
                "the scheduler at {} is manylane {}, and this is {VERSION}; all must be of one release",
                self.address, cluster_info.version
            ))),
        }
    }

    /// The task reports of a job that has succeeded.
    pub async fn reports(&self, job: &str) -> Result<Vec<TaskReport>> {
        self.get(&format!("/jobs/{job}")).await
    }

    /// The ids of the files that are the output of a stage, which has succeeded in a job that is running.
    pub async fn files(&self, job: &str, stage: usize) -> Result<HashSet<u64>> {
        self.get(&format!("/jobs/{job}/stages/{stage}")).await
    }

    async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let answer = async {
            let mut channel = self.channel();
            std::future::poll_fn(|context| channel.poll_ready(context)).await?;
            let answer = channel
                .call(Request::get(path).body(Default::default())?)
                .await?;
            if !answer.status().is_success() {
                return Err(format!("it answers {}", answer.status()).into());
            }
            Ok(serde_json::from_slice(
                &answer.into_body().collect().await?.to_bytes(),
            )?)
        };
        (answer.await).map_err(|error: Box<dyn Error + Send + Sync>| self.unreachable(&*error))
    }

    fn unreachable(&self, error: &(dyn Error + 'static)) -> DataFusionError {
        RemoteError::of_cluster(format!(
            "cannot reach a scheduler at {}: {}",
            self.address,
            root(error)
        ))
    }
}

/// The last of the causes of `error`.
pub fn root<'a>(error: &'a (dyn Error + 'static)) -> &'a dyn Error {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.last().unwrap_or(error)
}
