"""Amazon Bedrock's Converse API, as boto3 takes and gives it."""
