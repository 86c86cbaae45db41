"""One reader for each format of rollout log."""

from envusers.inputs.rollouts.formats.anthropic import AnthropicReader, ClaudeCodeReader
from envusers.inputs.rollouts.formats.atif import AtifReader
from envusers.inputs.rollouts.formats.awm import AwmReader
from envusers.inputs.rollouts.formats.chat import ChatReader, TrlReader
from envusers.inputs.rollouts.formats.inspect_ai import InspectReader
from envusers.inputs.rollouts.formats.openenv import OpenEnvReader
from envusers.inputs.rollouts.formats.openhands import OpenHandsReader
from envusers.inputs.rollouts.formats.own import OwnReader
from envusers.inputs.rollouts.formats.reader import Reader
from envusers.inputs.rollouts.formats.responses import ResponsesReader
from envusers.inputs.rollouts.formats.swe import MiniSweAgentReader, SweAgentReader
from envusers.inputs.rollouts.formats.tau import Tau2Reader, TauReader
from envusers.inputs.rollouts.formats.traces import TracesReader
from envusers.inputs.rollouts.formats.transcripts import SkyRlReader, VerlReader

READERS: tuple[type[Reader], ...] = (
    TracesReader,
    OwnReader,
    ResponsesReader,
    AtifReader,
    AwmReader,
    SweAgentReader,
    OpenEnvReader,
    ClaudeCodeReader,
    TrlReader,
    VerlReader,
    SkyRlReader,
    TauReader,
    Tau2Reader,
    InspectReader,
    OpenHandsReader,
    MiniSweAgentReader,
    AnthropicReader,
    ChatReader,
)
"""A record goes to the first reader that recognizes it. Many formats include `messages`, so plain chat comes last."""
