path: HuggingFaceTB/SmolLM2-1.7B-Instruct # a hub id or a directory
revision: null
