//! Puts the fusion rule, the settings and `EXPLAIN`'s notes into a DataFusion context.

use std::any::Any;
use std::sync::Arc;

use datafusion::common::{Result, config_err, plan_datafusion_err};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::SessionContext;
use manylane_common::memory::pool::LimitedPool;
use manylane_common::options::MAX_THREADS;

use crate::explain::ExplainPlanner;
use crate::optimizer::FusionRule;
use crate::optimizer::sort::SortRule;
use crate::options::Options;
use crate::planner::JoinOrderRule;
use crate::planner::key_filters::KeyFilterRule;
use crate::settings::Settings;
use crate::upstream::bounded_windows::BoundedWindows;
use crate::upstream::filter_projections::SplitFilters;
use crate::upstream::padded_constants::PaddedConstants;
use crate::upstream::parquet_float_bounds::InexactFloatBounds;
use crate::upstream::sort_below_offset::OffsetBarrier;

/// The rule that fusion comes just before. After it, repartitions split the pipelines.
const NEXT_RULE: &str = "EnsureRequirements";

/// Adds the physical rules and `options` to `context`. Calling it again only replaces the options.
pub fn install(context: SessionContext, options: Options) -> Result<SessionContext> {
    if options
        .threads
        .is_some_and(|threads| threads.get() > MAX_THREADS)
    {
        return config_err!("there can be at most {MAX_THREADS} threads");
    }
    let mut settings = Settings::new(&options)?;
    let shared = context.state_ref();
    let mut state = shared.write();
    let mut rules = state.physical_optimizers().to_vec();
    if !rules.iter().any(|rule| rule.name() == FusionRule::NAME) {
        let selection = rules
            .extract_if(.., |rule| rule.name() == "join_selection")
            .next();
        let position = rules
            .iter()
            .position(|rule| rule.name() == NEXT_RULE)
            .ok_or_else(|| {
                plan_datafusion_err!("manylane needs DataFusion's optimiser rule {NEXT_RULE}")
            })?;
        rules.insert(position + 1, Arc::new(OffsetBarrier::Reveal));
        rules.insert(position, Arc::new(OffsetBarrier::Hide));
        rules.insert(position, Arc::new(FusionRule));
        if let Some(selection) = selection {
            rules.insert(position, Arc::new(JoinOrderRule(selection)));
        }
        rules.insert(0, Arc::new(PaddedConstants));
        rules.insert(0, Arc::new(InexactFloatBounds));
        rules.push(Arc::new(SortRule));
        rules.push(Arc::new(BoundedWindows));
        rules.push(Arc::new(KeyFilterRule));
        for place in (0..rules.len()).rev() {
            if rules[place].name() == "ProjectionPushdown" {
                rules.insert(place, Arc::new(SplitFilters));
            }
        }
        *state = SessionStateBuilder::new_from_existing(state.clone())
            .with_session_id(state.session_id().to_owned())
            .with_physical_optimizer_rules(rules)
            .with_query_planner(Arc::new(ExplainPlanner(state.query_planner().clone())))
            .build();
    }
    let pool = state.runtime_env().memory_pool.clone() as Arc<dyn Any + Send + Sync>;
    settings.pool = pool.downcast().ok();
    if settings.pool.is_none() && settings.memory.is_some() {
        let pool = settings.pool.insert(Arc::<LimitedPool>::default()).clone();
        let runtime =
            RuntimeEnvBuilder::from_runtime_env(state.runtime_env()).with_memory_pool(pool);
        *state = SessionStateBuilder::new_from_existing(state.clone())
            .with_session_id(state.session_id().to_owned())
            .with_runtime_env(runtime.build_arc()?)
            .build();
    }
    settings
        .pool
        .iter()
        .for_each(|pool| pool.set_limit(settings.memory));
    let config = state.config_mut().options_mut();
    config.extensions.insert(settings);
    config.extensions.insert(options.warnings);
    if let Some(threads) = options.threads {
        config.execution.target_partitions = threads.get();
    }
    drop(state);
    Ok(context)
}
