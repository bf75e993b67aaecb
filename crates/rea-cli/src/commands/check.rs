//! `rea check`.

use std::fmt::Write;

use rea_sync::{CheckReport, Config, Error, Problem};

use crate::arguments::Format;
use crate::output::{Exit, Outcome, json_line, print};

pub async fn check(config: Result<Config, Error>, format: Format) -> Outcome {
    let report = match config {
        Ok(config) => rea_sync::check(&config).await,
        Err(error) => {
            let problems = vec![Problem { message: error.to_string(), is_in_configuration: true }];
            CheckReport { problems, ..CheckReport::default() }
        }
    };
    if format.json {
        print(json_line(&report))?;
    } else {
        print(describe(&report))?;
        report.problems.iter().for_each(|problem| eprintln!("error: {}", problem.message));
    }
    Ok(match &report.problems[..] {
        [] => Exit::Fine,
        problems if problems.iter().any(|problem| problem.is_in_configuration) => Exit::Usage,
        _ => Exit::Failed,
    })
}

fn describe(report: &CheckReport) -> String {
    let mut text = String::new();
    for index in &report.indexes {
        let _ = match &index.sample {
            Some(sample) => writeln!(
                text,
                "Index `{}`, document {:?}:\n{}\n",
                index.name, sample.id, sample.doc
            ),
            None if index.is_supplied => {
                writeln!(text, "Index `{}`: its owner supplies the documents.\n", index.name)
            }
            None => {
                writeln!(text, "Index `{}`: none of its first rows gives a document.\n", index.name)
            }
        };
    }
    text.extend(report.advice.iter().map(|advice| format!("advice: {advice}\n")));
    text + if report.problems.is_empty() { "No problems.\n" } else { "" }
}
