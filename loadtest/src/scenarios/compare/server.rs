//! The servers that are compared.

use std::path::PathBuf;

pub enum ComparedServer {
    Typha,
    Gateway { program: PathBuf, driver: String, is_scoped: bool },
    Bare(PathBuf),
}

impl ComparedServer {
    pub fn name(&self) -> String {
        match self {
            Self::Typha => "typha".to_owned(),
            Self::Gateway { is_scoped: true, .. } => "scoped".to_owned(),
            Self::Gateway { driver, .. } => driver.clone(),
            Self::Bare(program) => program.file_name().unwrap_or_default().display().to_string(),
        }
    }
}
