path: HuggingFaceTB/SmolLM2-360M-Instruct # a hub id or a directory
revision: null
