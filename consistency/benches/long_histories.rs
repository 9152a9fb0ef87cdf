//! How long `linearizable` takes on long histories, reading the file included.

#[path = "../tests/common/mod.rs"]
mod common;

use std::time::{Duration, Instant};

use common::{Workload, plant_stale_read, render};
use consistency::{Check, Judgement, judge};

const BUDGET: Duration = Duration::from_secs(15);

fn main() -> std::io::Result<()> {
    println!("operations  processes  keys  values  unknown          correct  late stale read");
    let sizes = [
        (20_000, 10, 1, 0.03),
        (20_000, 20, 1, 0.03),
        (1_000_000, 10, 100, 0.001),
        (1_000_000, 10, 1, 0.001),
    ];
    for (operations, processes, keys, unknown) in sizes {
        for values in [None, Some(5)] {
            let workload = Workload { operations, processes, keys, values, unknown };
            let mut history = workload.run(&mut fastrand::Rng::with_seed(1));
            let correct = time(render(&history))?;
            plant_stale_read(&mut history);
            let stale = time(render(&history))?;
            let values = values.map_or("unique".to_owned(), |count| count.to_string());
            let unknown = unknown * 100.0;
            println!(
                "{operations:>10} {processes:>10} {keys:>5} {values:>7} {unknown:>7}% {correct:>16} {stale:>16}"
            );
        }
    }
    Ok(())
}

fn time(text: String) -> std::io::Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    let start = Instant::now();
    let verdict = match judge(Check::Linearizable, file.path(), BUDGET) {
        Ok(Judgement::Violated { .. }) => "violated",
        Ok(_) => "holds",
        Err(_) => "undecided",
    };
    Ok(format!("{verdict} {:.2} s", start.elapsed().as_secs_f64()))
}
