//! Which part of which campaign this process is.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use history::Shard;

#[derive(Args)]
#[command(next_help_heading = "Many machines")]
pub struct Sharding {
    /// Joins the campaign of this name as a shard, which goes on where it was if it is started again
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    campaign: Option<String>,
    /// Which shard, from 1. With `auto` for I, the job array tells [default: Slurm's, Kubernetes' or AWS Batch's]
    #[arg(long, value_name = "I/N", requires = "campaign")]
    shard: Option<Part>,
}

#[derive(Clone, Copy)]
struct Part {
    index: Option<u32>,
    count: u32,
}

impl FromStr for Part {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let part = text.split_once('/').and_then(|(index, count)| {
            let index = if index == "auto" { None } else { Some(index.parse().ok()?) };
            Some(Self { index, count: count.parse().ok()? })
        });
        let is_sound = |part: &Self| (1..=part.count).contains(&part.index.unwrap_or(1));
        part.filter(is_sound).ok_or("expected a shard from 1/N to N/N, or auto/N")
    }
}

impl Sharding {
    pub fn shard(&self) -> Result<Option<Shard>> {
        self.campaign.clone().map(|campaign| self.find(campaign, |name| std::env::var(name).ok())).transpose()
    }

    fn find(&self, campaign: String, variable: impl Fn(&str) -> Option<String>) -> Result<Shard> {
        let given_count = self.shard.map(|part| part.count);
        if let Some(index) = self.shard.and_then(|part| part.index) {
            return Ok(Shard { campaign, index, count: given_count });
        }
        let number = |name: &str| {
            let parse =
                |text: String| text.trim().parse::<u32>().with_context(|| format!("{name} is `{text}`"));
            variable(name).map(parse).transpose()
        };
        let (from_zero, count) = match number("SLURM_ARRAY_TASK_ID")? {
            Some(id) => {
                let first = number("SLURM_ARRAY_TASK_MIN")?.unwrap_or(0);
                let place = id.saturating_sub(first) / number("SLURM_ARRAY_TASK_STEP")?.unwrap_or(1).max(1);
                (Some(place), given_count.or(number("SLURM_ARRAY_TASK_COUNT")?))
            }
            None => (number("JOB_COMPLETION_INDEX")?.or(number("AWS_BATCH_JOB_ARRAY_INDEX")?), given_count),
        };
        let index = from_zero.map(|place| place.saturating_add(1)).context(
            "no job array of Slurm, Kubernetes or AWS Batch says which shard this is; pass --shard I/N, or under sudo -E",
        )?;
        ensure!(
            count.is_none_or(|count| index <= count),
            "the job array makes this shard {index}, of only {}; pass --shard I/N",
            count.unwrap_or(0)
        );
        Ok(Shard { campaign, index, count })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheduler_s_index_is_counted_from_one() {
        let slurm =
            "SLURM_ARRAY_TASK_MIN=10 SLURM_ARRAY_TASK_STEP=5 SLURM_ARRAY_TASK_COUNT=3 SLURM_ARRAY_TASK_ID";
        let cases = [
            (None, format!("{slurm}=20"), Some((3, Some(3)))),
            (None, format!("{slurm}=25"), None),
            (Some("1/2"), format!("{slurm}=20"), Some((1, Some(2)))),
            (None, "JOB_COMPLETION_INDEX=0".into(), Some((1, None))),
            (Some("auto/8"), "AWS_BATCH_JOB_ARRAY_INDEX=7".into(), Some((8, Some(8)))),
            (Some("auto/7"), "AWS_BATCH_JOB_ARRAY_INDEX=7".into(), None),
            (None, "JOB_COMPLETION_INDEX=x".into(), None),
            (None, String::new(), None),
        ];
        for (given, environment, expected) in cases {
            let variable = |name: &str| {
                let mut pairs = environment.split(' ').filter_map(|pair| pair.split_once('='));
                pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
            };
            let sharding = Sharding { campaign: None, shard: given.map(|text| text.parse().unwrap()) };
            let found = sharding.find(String::new(), variable).ok().map(|shard| (shard.index, shard.count));
            assert_eq!(found, expected, "{environment}");
        }
        assert!(["0/2", "3/2", "2", "auto/0"].iter().all(|text| text.parse::<Part>().is_err()));
    }
}
