//! Images pass from node to node, so that a name means the same on each, even one that no registry has.

use std::io::{self, Seek};

use anyhow::Result;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use firesteel_image::Source;
use firesteel_proto::ByteSize;
use firesteel_server::extension::{Answer, ApiError, Code, arriving, blocking, download, reader};

use super::Node;
use crate::peers::{Order, Whose};

impl Node {
    async fn image_id(&'static self, image: Whose) -> Answer<Option<String>> {
        let Some(tenant) = self.platform().known_tenant(&image.tenant) else { return Ok(None) };
        // The create says what is wrong with a name.
        blocking(move || {
            Ok(tenant.images()?.find(&image.name).ok().flatten().map(|it| it.id.hex()))
        })
        .await
    }

    pub(super) async fn give_image(
        &'static self,
        image: Whose,
        unless: Option<String>,
    ) -> Answer<Response> {
        match self.image_id(image.clone()).await? {
            None => Ok(StatusCode::NO_CONTENT.into_response()),
            id if id == unless => Ok(StatusCode::NOT_MODIFIED.into_response()),
            _ => {
                download((), move |output| {
                    self.platform().tenant(&image.tenant)?.images()?.save(&[image.name], output)
                })
                .await
            }
        }
    }

    pub(super) async fn fetch_image(
        &'static self,
        image: Whose,
        sources: Vec<String>,
    ) -> Answer<()> {
        if sources.iter().all(|it| *it == self.config.address) {
            return Ok(());
        }
        let unless = self.image_id(image.clone()).await?;
        for source in sources {
            let order = Order::Image { image: image.clone(), unless: unless.clone() };
            let unreachable = |error| -> ApiError {
                Code::Unreachable
                    .saying(format_args!("cannot ask {source} for the image: {error:#}"))
            };
            let response = self.peers.order(&source, &order).await.map_err(unreachable)?;
            match response.status() {
                StatusCode::NO_CONTENT => {}
                StatusCode::NOT_MODIFIED => break,
                _ => {
                    let tar = reader(arriving(response.into_body(), ByteSize(u64::MAX))?);
                    return blocking(move || self.load(&image, tar)).await;
                }
            }
        }
        Ok(())
    }

    fn load(&self, image: &Whose, mut tar: impl io::Read) -> Result<()> {
        let mut file = tempfile::tempfile_in(&self.scratch)?;
        io::copy(&mut tar, &mut file).and_then(|_| file.rewind())?;
        let store = self.platform().tenant(&image.tenant)?.images()?;
        store.load(Source::Upload(&file), None, &|_, _| {}).map(drop)
    }
}
