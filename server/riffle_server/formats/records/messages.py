"""The protobuf messages of TensorFlow and ArrayRecord that Riffle reads, so that it needs no generated code."""

from __future__ import annotations

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

# An Example is a SequenceExample without feature lists. The entries of an ArrayRecord's footer, laid end to end, read
# as one Footer, and its postscript's first field is an offset too.
_FILE = """
name: "records.proto" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "Floats" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT } }
message_type { name: "Integers" field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 } }
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Bytes" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Floats" oneof_index: 0 }
  field { name: "integers" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type { name: "Steps" field { name: "steps" number: 1 label: LABEL_REPEATED type_name: "Feature" } }
message_type {
  name: "NamedFeature"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" }
}
message_type {
  name: "NamedSteps"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Steps" }
}
message_type { name: "Features" field { name: "named" number: 1 label: LABEL_REPEATED type_name: "NamedFeature" } }
message_type { name: "FeatureLists" field { name: "named" number: 1 label: LABEL_REPEATED type_name: "NamedSteps" } }
message_type {
  name: "Example"
  field { name: "features" number: 1 type_name: "Features" }
  field { name: "feature_lists" number: 2 type_name: "FeatureLists" }
}
message_type {
  name: "Footer"
  field { name: "offsets" number: 1 label: LABEL_REPEATED type: TYPE_UINT64 }
  field { name: "sizes" number: 2 label: LABEL_REPEATED type: TYPE_UINT64 }
  field { name: "records" number: 3 label: LABEL_REPEATED type: TYPE_UINT64 }
}
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_FILE, descriptor_pb2.FileDescriptorProto()))
Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))
Footer: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Footer"))
