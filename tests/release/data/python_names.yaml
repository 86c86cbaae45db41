# What a Python program could import from release dc7a5f1. A name is written as `module:attribute`.

exported: [Client, EnvFailure, EnvUser, HttpClient, McpUser, OpenEnvHttpUser, OpenEnvUser, Reply, VectorEnvUser,
  exponential, lognormal, sampled, tag, task, uniform]

# Each name with its parameters, as they would stand in a `def`.
parameters:
  envusers:uniform: min_s, max_s
  envusers:lognormal: median_s, p90_s
  envusers:exponential: mean_s
  envusers:sampled: times
  envusers:EnvFailure: kind, reason, detail=''
  envusers:Reply: observation, reward=None, done=False, agent_error=None
  envusers:Client.connect: self
  envusers:Client.reset: self, data
  envusers:Client.list_tools: self
  envusers:Client.step: self, action
  envusers:Client.call_tool: self, name, arguments
  envusers:Client.state: self
  envusers:Client.close: self
  envusers:Client.drop: self, *, reset=False
  envusers:HttpClient.post: self, route, message
  envusers:HttpClient.drop: self, *, reset=False
  envusers:EnvUser: environment
  envusers:EnvUser.on_start: self
  envusers:EnvUser.on_stop: self
  envusers:EnvUser.on_episode_start: self
  envusers:EnvUser.on_episode_end: self
  envusers:EnvUser.context: self
  envusers:EnvUser.wait: self

# Each class with a class that it derives from.
bases:
  envusers:EnvFailure: Exception
  envusers:Reply: tuple
  envusers:HttpClient: Client
  envusers:EnvUser: User
  envusers:OpenEnvUser: EnvUser
  envusers:OpenEnvHttpUser: EnvUser
  envusers:McpUser: EnvUser
  envusers:VectorEnvUser: EnvUser
  envusers.locustfiles.episodes:Agent: OpenEnvUser
  envusers.locustfiles.awm:AwmAgent: OpenEnvUser
  envusers.locustfiles.benchmark:Waiter: OpenEnvUser
  envusers.locustfiles.openenv_http:HttpAgent: OpenEnvHttpUser
  envusers.locustfiles.mcp_tools:McpAgent: McpUser
  envusers.locustfiles.vector:BatchAgent: VectorEnvUser

# Each class attribute with its default.
defaults:
  envusers:EnvUser.turns: (3, 20)
  envusers:EnvUser.reset_data: None
  envusers:EnvUser.lists_tools: "True"
  envusers:EnvUser.fixture: None
  envusers:EnvUser.host: None
  envusers:EnvUser.weight: "1"
  envusers:EnvUser.fixed_count: "0"

# These only have to exist.
others:
  - envusers:Client.host
  - envusers:Client.request_type
  - envusers:EnvUser.client_class
  - envusers:EnvUser.rng
  - envusers:EnvUser.wait_time
  - envusers.locustfiles.episodes:Agent.tasks
