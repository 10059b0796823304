path: HuggingFaceTB/SmolLM2-135M-Instruct # a hub id or a directory
revision: null
