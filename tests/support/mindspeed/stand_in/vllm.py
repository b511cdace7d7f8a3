from toy import LLM, SamplingParams

__all__ = ["LLM", "SamplingParams"]
