//! Runs a correction in the place of one of DataFusion's physical rules.

use std::sync::Arc;

use datafusion::common::Result;
use datafusion::config::ConfigOptions;
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use manylane_common::Plan;

use super::{filtered_totals, filters_by_name, unread_partitions, unrecognised_orders};

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

/// Runs in the place of a rule, which it may call.
type Fence = fn(&dyn PhysicalOptimizerRule, Plan, &ConfigOptions) -> Result<Plan>;

/// `rule` within its corrections, the first of them innermost.
pub(super) fn fenced(rule: Rule) -> Rule {
    let fences: &[Fence] = match rule.name() {
        "aggregate_statistics" => &[filtered_totals::use_statistics],
        "FilterPushdown" => &[filters_by_name::push_down],
        "FilterPushdown(Post)" => &[filters_by_name::push_down, unread_partitions::push_down],
        "SanityCheckPlan" => &[|_, plan, config| unrecognised_orders::check(plan, config)],
        _ => &[],
    };
    (fences.iter()).fold(rule, |rule, &fence| Arc::new(Fenced { rule, fence }))
}

#[derive(Debug)]
struct Fenced {
    rule: Rule,
    fence: Fence,
}

impl PhysicalOptimizerRule for Fenced {
    fn optimize(&self, plan: Plan, config: &ConfigOptions) -> Result<Plan> {
        (self.fence)(&*self.rule, plan, config)
    }

    fn name(&self) -> &str {
        self.rule.name()
    }

    fn schema_check(&self) -> bool {
        self.rule.schema_check()
    }
}
