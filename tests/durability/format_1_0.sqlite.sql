-- A database as schema revision 1.0 stored it. Every later release must open it whole, so never edit this file.
BEGIN TRANSACTION;
CREATE TABLE store_alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT store_alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "store_alembic_version" VALUES('1.0');
CREATE TABLE store_appends (
	conversation_id TEXT NOT NULL,
	"key" TEXT NOT NULL,
	digest TEXT NOT NULL,
	version BIGINT NOT NULL,
	position INTEGER NOT NULL,
	CONSTRAINT store_appends_pkey PRIMARY KEY (conversation_id, "key"),
	CONSTRAINT store_appends_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_appends" VALUES('every-kind','first','cf9330b74ceca1e1c195f7e8763c753c1bea1d2567aec73c2cd311234f21577a',1,0);
CREATE TABLE store_conversations (
	id TEXT NOT NULL,
	owner TEXT,
	title TEXT,
	metadata TEXT,
	version BIGINT NOT NULL,
	message_count INTEGER NOT NULL,
	tokens BIGINT NOT NULL,
	next_position INTEGER NOT NULL,
	created_at BIGINT NOT NULL,
	updated_at BIGINT NOT NULL,
	removed_at BIGINT NOT NULL,
	CONSTRAINT store_conversations_pkey PRIMARY KEY (id)
);
INSERT INTO "store_conversations" VALUES('every-kind','u42','Lost bag','{"desk":3}',2,6,2471,6,1798274313766771,1798274313774404,1798274313766771);
CREATE TABLE store_messages (
	conversation_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	version BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	running_tokens BIGINT NOT NULL,
	turn_position INTEGER,
	reply_position INTEGER,
	compaction_position INTEGER,
	role TEXT NOT NULL,
	origin TEXT,
	envelope TEXT,
	model TEXT,
	input_tokens BIGINT,
	output_tokens BIGINT,
	cache_read_tokens BIGINT,
	cache_write_tokens BIGINT,
	CONSTRAINT store_messages_pkey PRIMARY KEY (conversation_id, position),
	CONSTRAINT store_messages_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
)
 WITHOUT ROWID

;
INSERT INTO "store_messages" VALUES('every-kind',0,9,1,1798274313768338,9,NULL,NULL,NULL,'system',NULL,'{"name":"desk","timestamp":1700000000000}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES('every-kind',1,1547,1,1798274313768338,1556,1,NULL,NULL,'user',NULL,'{"user":"u42","metadata":{"channel":"web"}}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES('every-kind',2,77,1,1798274313768338,1633,1,2,NULL,'assistant','anthropic','{"model":"model-1","usage":{"input_tokens":120,"output_tokens":30,"cache_read_tokens":100,"cache_write_tokens":5},"stop_reason":"tool_use"}','model-1',120,30,100,5);
INSERT INTO "store_messages" VALUES('every-kind',3,789,1,1798274313768338,2422,1,2,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES('every-kind',4,45,1,1798274313768338,2467,1,NULL,NULL,'assistant',NULL,'{"extra":{"phase":"final"}}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES('every-kind',5,4,1,1798274313768338,2471,1,NULL,NULL,'auditor',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE store_parts (
	conversation_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	part_index INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	call_position INTEGER,
	call_index INTEGER,
	kind TEXT NOT NULL,
	body TEXT NOT NULL,
	exact_body TEXT,
	data BLOB,
	CONSTRAINT store_parts_pkey PRIMARY KEY (conversation_id, position, part_index),
	CONSTRAINT store_parts_fkey FOREIGN KEY(conversation_id, position) REFERENCES store_messages (conversation_id, position)
);
INSERT INTO "store_parts" VALUES('every-kind',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"You trace lost luggage."}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',1,0,8,NULL,NULL,'Text','{"type":"Text","text":"Where is it? 🧳"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',1,1,765,NULL,NULL,'FileData','{"type":"FileData","fileUri":"https://example.org/tag.png","mimeType":"image/png"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',1,2,765,NULL,NULL,'InlineData','{"type":"InlineData","mimeType":"image/png","data":7}',NULL,X'89504E4700FFFE');
INSERT INTO "store_parts" VALUES('every-kind',1,3,5,NULL,NULL,'Resource','{"type":"Resource","resourceId":"r1","mediaType":"image/png"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',2,0,4,NULL,NULL,'Reasoning','{"type":"Reasoning","text":"Look it up.","extra":{"signature":"c2lnbmVk"}}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',2,1,42,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a�b�","big":1000000000000000000000000000000},"callId":"call_1"}','{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a\u0000b\ud83d","big":1000000000000000000000000000000},"callId":"call_1"}',X'');
INSERT INTO "store_parts" VALUES('every-kind',2,2,10,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"photo","args":{},"callId":"call_2"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',2,3,17,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"refund","args":{"amount":12.5},"callId":"call_3"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',3,0,14,2,1,'ToolOutput','{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":"Infinity"},"callId":"call_1","remoteId":"2vxsx-fae"}','{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":Infinity},"callId":"call_1","remoteId":"2vxsx-fae"}',X'');
INSERT INTO "store_parts" VALUES('every-kind',3,1,771,2,2,'ToolOutput','{"type":"ToolOutput","name":"photo","output":[{"type":"Text","text":"blurred"},{"type":"InlineData","mimeType":"image/png","data":7}],"isError":true,"callId":"call_2","outputIsParts":true}',NULL,X'89504E4700FFFE');
INSERT INTO "store_parts" VALUES('every-kind',4,0,5,NULL,NULL,'Text','{"type":"Text","text":"It is in Lisbon."}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',4,1,9,NULL,NULL,'Citation','{"type":"Citation","resourceId":"doc-1","label":"Handling log","uri":"https://example.org/log","excerpt":"scanned at LIS"}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',4,2,8,NULL,NULL,'Data','{"type":"Data","slot":"map","value":{"lat":38.77}}',NULL,NULL);
INSERT INTO "store_parts" VALUES('every-kind',4,3,7,NULL,NULL,'Action','{"type":"Action","name":"notify","payload":{"by":"sms"},"recipients":["aaaaa-aa"],"signature":2}',NULL,X'0102');
INSERT INTO "store_parts" VALUES('every-kind',4,4,12,NULL,NULL,'AnyPart','{"type":"AnyPart","value":{"type":"hologram","frames":[1,null]}}',NULL,NULL);
CREATE TABLE store_summaries (
	conversation_id TEXT NOT NULL,
	through INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	text TEXT NOT NULL,
	CONSTRAINT store_summaries_pkey PRIMARY KEY (conversation_id, through),
	CONSTRAINT store_summaries_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_summaries" VALUES('every-kind',1,4,'A bag is lost.');
CREATE TABLE store_tool_calls (
	conversation_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	part_index INTEGER NOT NULL,
	reply_position INTEGER NOT NULL,
	called_at BIGINT NOT NULL,
	answered_at BIGINT,
	output_position INTEGER,
	output_index INTEGER,
	call_id TEXT,
	name TEXT NOT NULL,
	status TEXT NOT NULL,
	owner TEXT,
	CONSTRAINT store_tool_calls_pkey PRIMARY KEY (conversation_id, position, part_index),
	CONSTRAINT store_tool_calls_fkey FOREIGN KEY(conversation_id, position, part_index) REFERENCES store_parts (conversation_id, position, part_index)
);
INSERT INTO "store_tool_calls" VALUES('every-kind',2,1,2,1798274313768338,1798274313768338,3,0,'call_1','find','ok','u42');
INSERT INTO "store_tool_calls" VALUES('every-kind',2,2,2,1798274313768338,1798274313768338,3,1,'call_2','photo','error','u42');
INSERT INTO "store_tool_calls" VALUES('every-kind',2,3,2,1798274313768338,NULL,NULL,NULL,'call_3','refund','pending','u42');
CREATE INDEX store_conversations_by_time ON store_conversations (updated_at, id);
CREATE INDEX store_conversations_by_owner ON store_conversations (owner, updated_at, id) WHERE owner IS NOT NULL;
CREATE INDEX store_tool_calls_by_id ON store_tool_calls (call_id, conversation_id, position, part_index);
CREATE INDEX store_tool_calls_by_name ON store_tool_calls (name, called_at);
CREATE INDEX store_tool_calls_by_time ON store_tool_calls (called_at);
CREATE INDEX store_tool_calls_by_owner ON store_tool_calls (owner, called_at) WHERE owner IS NOT NULL;
CREATE INDEX store_tool_calls_by_status ON store_tool_calls (status, called_at) WHERE status <> 'ok';
CREATE INDEX store_tool_calls_pending ON store_tool_calls (conversation_id, status, position, part_index) WHERE status = 'pending';
COMMIT;
