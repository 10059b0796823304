path: random:recurrentgemma-2b # random weights, for timing
revision: null
