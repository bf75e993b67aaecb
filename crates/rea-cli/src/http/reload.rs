//! Putting an edited `rea.toml` in force.

use std::convert::Infallible;
use std::sync::Arc;

use super::Api;
use super::tokens::Tokens;
use crate::edits::LOOK_EVERY;

impl Api {
    pub(super) async fn keep_following_file(self: &Arc<Self>) -> Infallible {
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            self.follow_file().await;
        }
    }

    /// Returns once the file as it is now is in force, or with the reason why it is not.
    pub(super) async fn follow_file(self: &Arc<Self>) -> Option<String> {
        let this = self.clone();
        // A caller who hangs up must not stop it half-way.
        tokio::spawn(async move { this.look().await }).await.ok()?
    }

    async fn look(&self) -> Option<String> {
        let apply = |config| async move {
            let tokens = Tokens::of(&config, &self.tokens.borrow())?;
            self.service.reconfigure(&config).await?;
            self.tokens.send_replace(tokens);
            Ok(())
        };
        let mut followed = self.followed.as_ref()?.lock().await;
        followed.look(&self.service.config(), apply).await
    }
}
