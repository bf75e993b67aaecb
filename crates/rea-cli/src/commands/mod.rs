//! The commands, a file for each group.

mod changes;
mod check;
mod dead;
mod demo;
mod init;
mod load;
mod pause;
mod push;
mod read;
mod rebuild;
mod run;
mod setup;
mod status;
mod verify;
mod work;

use rea_sync::{Script, StartOptions};

use crate::arguments::{Arguments, Command, Format, Role};
use crate::output::{Exit, Failure, Outcome};

pub async fn run(Arguments { file, command }: Arguments) -> Outcome {
    let config = || file.load();
    match command {
        Command::Demo => demo::demo().await,
        Command::Init { url, table, force } => init::init(&file.config, &url, &table, force).await,
        Command::Changes { source } => changes::changes(&config()?, &source).await,
        Command::Check(format) => check::check(config(), format).await,
        Command::Setup { consent, keep_journal_mode } => {
            let scripts = Script::setup(&config()?, keep_journal_mode).await?;
            setup::apply(&scripts, consent, "is set up; start `rea run`").await
        }
        Command::Teardown(consent) => {
            let scripts = Script::teardown(&config()?).await?;
            setup::apply(
                &scripts,
                consent,
                "holds nothing of rea's; the data_dir, the indexes and any journal mode are as they were",
            )
            .await
        }
        Command::Run { role: Some(Role::Index), once: false, force: false, .. } => {
            work::work(file).await
        }
        Command::Run { role: Some(Role::Index), .. } => Err(Failure::Said(
            Exit::Usage,
            "--once and --force are for the capturing process; leave them out here".into(),
        )),
        Command::Run { once, force, role, json } => {
            let options = StartOptions { force, uses_workers: role.is_some() };
            if once {
                run::once(&config()?, options, Format { json }).await
            } else {
                run::run(file, options).await
            }
        }
        Command::Wait { indexes, timeout, format } => {
            status::wait(&config()?, indexes, timeout, format).await
        }
        Command::Status(format) => status::status(&config()?, format).await,
        Command::Push(push) => push::push(&config()?, push).await,
        Command::Load(load) => load::load(&config()?, load).await,
        Command::Pause(indexes) => pause::set(&config()?, "pause", indexes).await,
        Command::Resume(indexes) => pause::set(&config()?, "resume", indexes).await,
        Command::Rebuild(rebuild) => rebuild::rebuild(&config()?, rebuild).await,
        Command::Rollback { index, force, format } => {
            rebuild::rollback(&config()?, &index, force, format).await
        }
        Command::Verify(verify) => verify::verify(&config()?, verify).await,
        Command::Search(search) => read::search(&config()?, search).await,
        Command::Dead(command) => dead::dead(&config()?, command).await,
        Command::Dump { index } => read::dump(&config()?, &index).await,
    }
}
