-- A database as schema revision 2.0 stored it. Every later release must open it whole, so never edit this file.
BEGIN TRANSACTION;
CREATE TABLE store_alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT store_alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "store_alembic_version" VALUES('2.0');
CREATE TABLE store_appends (
	conversation_id TEXT NOT NULL,
	"key" TEXT NOT NULL,
	digest TEXT NOT NULL,
	version BIGINT NOT NULL,
	position INTEGER NOT NULL,
	CONSTRAINT store_appends_pkey PRIMARY KEY (conversation_id, "key"),
	CONSTRAINT store_appends_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_appends" VALUES('run','first','98373e13322af63a4b481afe21b2b2670051375fd867e5f2d979d7d8503803ca',1,0);
CREATE TABLE store_branches (
	conversation_id TEXT NOT NULL,
	branch INTEGER NOT NULL,
	first_position INTEGER NOT NULL,
	parent_position INTEGER NOT NULL,
	parent_nonce BIGINT NOT NULL,
	sibling_number INTEGER NOT NULL,
	version BIGINT NOT NULL,
	CONSTRAINT store_branches_pkey PRIMARY KEY (conversation_id, branch),
	CONSTRAINT store_branches_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_branches" VALUES('run',1,9,8,66026888612610,1,7);
INSERT INTO "store_branches" VALUES('run',2,8,7,125205339523220,1,8);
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
	updated_at BIGINT NOT NULL, history_mark BIGINT DEFAULT 0 NOT NULL, write_mark BIGINT DEFAULT 0 NOT NULL, draft_mark BIGINT, parent_id TEXT, child_name TEXT, parent_call TEXT, redacted_version BIGINT,
	CONSTRAINT store_conversations_pkey PRIMARY KEY (id)
);
INSERT INTO "store_conversations" VALUES('empty',NULL,NULL,NULL,0,0,0,0,1798328658410825,1798328658410895,1580351634299721987,-4113686144780976870,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_conversations" VALUES('odd/ü ','bob',NULL,NULL,2,7,2486,7,1798328658394778,1798328658395680,-3427374911744230520,3639740983811710589,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_conversations" VALUES('pruned',NULL,NULL,NULL,2,5,54,11,1798328658396441,1798328658410542,-475145338645428445,5255207018508777741,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_conversations" VALUES('run','ann','"\"Lost\u0000 bag"','{"desk":3,"weight":Infinity}',13,12,187,12,1798328658271881,1798328658335550,-4542042455522279179,-5048873678828113666,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_conversations" VALUES('run/helper~0994e239afd5731a','ann',NULL,NULL,1,3,38,3,1798328658336640,1798328658340390,6189968181744246872,-8237803039011929507,NULL,'run','helper','m10p1 1798328658331905',NULL);
INSERT INTO "store_conversations" VALUES('run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753','ann',NULL,NULL,1,1,9,1,1798328658341113,1798328658342349,5527196984023944025,9174824323465896713,NULL,'run/helper~0994e239afd5731a','helper''s helper',NULL,NULL);
INSERT INTO "store_conversations" VALUES('streaming',NULL,NULL,NULL,1,1,8,1,1798518711942855,1798518711968675,3981472034138411832,-8416052539902167908,4615147878904016030,NULL,NULL,NULL,NULL);
CREATE TABLE store_draft_chunks (
	conversation_id TEXT NOT NULL,
	first_event INTEGER NOT NULL,
	body TEXT NOT NULL,
	CONSTRAINT store_draft_chunks_pkey PRIMARY KEY (conversation_id, first_event),
	CONSTRAINT store_draft_chunks_fkey FOREIGN KEY(conversation_id) REFERENCES store_drafts (conversation_id)
);
INSERT INTO "store_draft_chunks" VALUES('streaming',0,'[{"type":"message_start","message":{"id":"msg_1","type":"message","role":"assistant","model":"m","content":[],"usage":{"input_tokens":10,"output_tokens":1}}},{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}},{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"Only "}},{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":"in "}}]');
CREATE TABLE store_drafts (
	conversation_id TEXT NOT NULL,
	format TEXT NOT NULL,
	window_body TEXT,
	CONSTRAINT store_drafts_pkey PRIMARY KEY (conversation_id),
	CONSTRAINT store_drafts_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_drafts" VALUES('streaming','anthropic','[[500,"anthropic",null,0.25,null,false,0.15,true,false,false,null],[0,500,true,null,1.0],1,13,13,[0,0,1.0,300],null,null,null,null,null,"t5cU4NVQMNMNjhJK",1,null,null,null,false]');
CREATE TABLE store_messages (
	id TEXT,
	pinned BOOLEAN NOT NULL,
	branch INTEGER NOT NULL,
	ready_from INTEGER,
	nonce BIGINT NOT NULL,
	ready_for BIGINT,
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
	CONSTRAINT store_messages_pkey PRIMARY KEY (conversation_id, branch, position),
	CONSTRAINT store_messages_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
)
 WITHOUT ROWID

;
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,141424472778768,NULL,'odd/ü ',0,9,1,1798328658394852,9,NULL,NULL,NULL,'system',NULL,'{"name":"desk","timestamp":1700000000000}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,1901322211789,NULL,'odd/ü ',1,1547,1,1798328658394852,1556,1,NULL,NULL,'user',NULL,'{"user":"u42","metadata":{"channel":"web"}}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,195759890366754,NULL,'odd/ü ',2,77,1,1798328658394852,1633,1,2,NULL,'assistant','anthropic','{"model":"model-1","usage":{"input_tokens":120,"output_tokens":30,"cache_read_tokens":100,"cache_write_tokens":5},"stop_reason":"tool_use"}','model-1',120,30,100,5);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,136903613571303,NULL,'odd/ü ',3,789,1,1798328658394852,2422,1,2,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,169232186500628,NULL,'odd/ü ',4,45,1,1798328658394852,2467,1,NULL,NULL,'assistant',NULL,'{"extra":{"phase":"final"}}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,42370062082334,NULL,'odd/ü ',5,4,1,1798328658394852,2471,1,NULL,NULL,'auditor',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,117627340121486,NULL,'odd/ü ',6,15,2,1798328658395680,2486,1,NULL,6,'assistant','anthropic',NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,0,163907690402884,511,'pruned',0,9,1,1798328658396500,9,0,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,7,186572918699431,511,'pruned',7,7,1,1798328658396500,178,0,NULL,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,8,179831662646952,511,'pruned',8,9,1,1798328658396500,187,8,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,9576278604385,399,'pruned',9,18,1,1798328658396500,205,8,9,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,9,226134167222694,399,'pruned',10,11,1,1798328658396500,216,8,9,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,41035702043004,NULL,'run',0,9,1,1798328658274033,9,NULL,NULL,NULL,'system',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES('q1',0,0,1,205092484955709,511,'run',1,9,1,1798328658274033,18,1,NULL,NULL,'user',NULL,'{"id":"q1"}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,189740837162673,399,'run',2,18,1,1798328658274033,36,1,2,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,2,15752437289493,399,'run',3,15,1,1798328658274033,51,1,2,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,1,0,NULL,215739505738247,399,'run',4,18,1,1798328658274033,69,1,4,NULL,'assistant',NULL,'{"pinned":true}',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,4,92350408462938,399,'run',5,15,1,1798328658274033,84,1,4,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,263820286749590,399,'run',6,18,1,1798328658274033,102,1,6,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,6,125205339523220,399,'run',7,16,1,1798328658274033,118,1,6,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,8,62255518996181,265,'run',8,7,10,1798328658325447,125,1,NULL,NULL,'assistant','anthropic','{"model":"m","usage":{"input_tokens":850,"output_tokens":5,"cache_read_tokens":0,"cache_write_tokens":0},"stop_reason":"end_turn","extra":{"$list":true},"metadata":{"rating":"good"}}','m',850,5,0,0);
INSERT INTO "store_messages" VALUES(NULL,0,0,9,264731965208194,511,'run',9,7,12,1798328658331905,132,9,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,142786021881826,399,'run',10,46,12,1798328658331905,178,9,10,NULL,'assistant',NULL,'{"usage":{"input_tokens":9,"output_tokens":8,"cache_read_tokens":7,"cache_write_tokens":2}}',NULL,9,8,7,2);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,123930675997448,NULL,'run',11,9,12,1798328658331905,187,9,10,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,1,9,8492689733250,511,'run',9,6,6,1798328658306123,132,9,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,1,NULL,133375607373782,399,'run',10,18,6,1798328658306123,150,9,10,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,2,8,66026888612610,265,'run',8,8,4,1798328658303440,126,1,NULL,NULL,'assistant','anthropic','{"model":"m","usage":{"input_tokens":850,"output_tokens":5,"cache_read_tokens":0,"cache_write_tokens":0},"stop_reason":"end_turn","extra":{"$list":true}}','m',850,5,0,0);
INSERT INTO "store_messages" VALUES(NULL,0,2,9,16405092531108,511,'run',9,6,8,1798328658320911,132,9,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,0,209404574561945,511,'run/helper~0994e239afd5731a',0,9,1,1798328658340390,9,0,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,NULL,21832137770107,399,'run/helper~0994e239afd5731a',1,18,1,1798328658340390,27,0,1,NULL,'assistant',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,1,213943932603160,399,'run/helper~0994e239afd5731a',2,11,1,1798328658340390,38,0,1,NULL,'tool',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,0,68804864012213,511,'run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753',0,9,1,1798328658342349,9,0,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_messages" VALUES(NULL,0,0,0,224908010893423,511,'streaming',0,8,1,1798518711943506,8,0,NULL,NULL,'user',NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE store_owner_state (
	owner TEXT NOT NULL,
	namespace TEXT NOT NULL,
	"key" TEXT NOT NULL,
	body TEXT,
	data BLOB,
	CONSTRAINT store_owner_state_pkey PRIMARY KEY (owner, namespace, "key")
);
INSERT INTO "store_owner_state" VALUES('ann','memory','likes','["aisle"]',NULL);
INSERT INTO "store_owner_state" VALUES('cy','memory','photo',NULL,X'89504E47');
CREATE TABLE store_parts (
	branch INTEGER NOT NULL,
	marked_error BOOLEAN,
	file_facts TEXT,
	conversation_id TEXT NOT NULL,
	position INTEGER NOT NULL,
	part_index INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	call_position INTEGER,
	call_index INTEGER,
	type TEXT NOT NULL,
	body TEXT NOT NULL,
	exact_json TEXT,
	data BLOB,
	CONSTRAINT store_parts_pkey PRIMARY KEY (conversation_id, branch, position, part_index),
	CONSTRAINT store_parts_fkey FOREIGN KEY(conversation_id, branch, position) REFERENCES store_messages (conversation_id, branch, position)
);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"You trace lost luggage."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',1,0,8,NULL,NULL,'Text','{"type":"Text","text":"Where is it? 🧳"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',1,1,765,NULL,NULL,'FileData','{"type":"FileData","fileUri":"https://example.org/tag.png","mimeType":"image/png"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,'[["image/png","is damaged",null,null,null]]','odd/ü ',1,2,765,NULL,NULL,'InlineData','{"type":"InlineData","mimeType":"image/png","data":7}',NULL,X'89504E4700FFFE');
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',1,3,5,NULL,NULL,'Resource','{"type":"Resource","resourceId":"r1","mediaType":"image/png"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',2,0,4,NULL,NULL,'Reasoning','{"type":"Reasoning","text":"Look it up.","extra":{"signature":"c2lnbmVk"}}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',2,1,42,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a�b�","big":1000000000000000000000000000000},"callId":"call_1"}','{"type":"ToolCall","name":"find","args":{"tag":"LX-1","odd":"a\u0000b\ud83d","big":1000000000000000000000000000000},"callId":"call_1"}',X'');
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',2,2,10,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"photo","args":{},"callId":"call_2"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',2,3,17,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"refund","args":{"amount":12.5},"callId":"call_3"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',3,0,14,2,1,'ToolOutput','{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":"Infinity"},"callId":"call_1","remoteId":"2vxsx-fae"}','{"type":"ToolOutput","name":"find","output":{"city":"Lisbon","km":Infinity},"callId":"call_1","remoteId":"2vxsx-fae"}',X'');
INSERT INTO "store_parts" VALUES(0,NULL,'[["image/png","is damaged",null,null,null]]','odd/ü ',3,1,771,2,2,'ToolOutput','{"type":"ToolOutput","name":"photo","output":[{"type":"Text","text":"blurred"},{"type":"InlineData","mimeType":"image/png","data":7}],"isError":true,"callId":"call_2","outputIsParts":true}',NULL,X'89504E4700FFFE');
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',4,0,5,NULL,NULL,'Text','{"type":"Text","text":"It is in Lisbon."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',4,1,9,NULL,NULL,'Citation','{"type":"Citation","resourceId":"doc-1","label":"Handling log","uri":"https://example.org/log","excerpt":"scanned at LIS"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',4,2,8,NULL,NULL,'Data','{"type":"Data","slot":"map","value":{"lat":38.77}}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',4,3,7,NULL,NULL,'Action','{"type":"Action","name":"notify","payload":{"by":"sms"},"recipients":["aaaaa-aa"],"signature":2}',NULL,X'0102');
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',4,4,12,NULL,NULL,'AnyPart','{"type":"AnyPart","value":{"type":"hologram","frames":[1,null]}}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'odd/ü ',6,0,11,NULL,NULL,'AnyPart','{"type":"AnyPart","value":{"type":"compaction","content":"All is well."}}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'pruned',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"Where is my bag?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'pruned',7,0,3,NULL,NULL,'Text','{"type":"Text","text":"In Lisbon."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'pruned',8,0,5,NULL,NULL,'Text','{"type":"Text","text":"Where is my bag?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'pruned',9,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"d0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'pruned',10,0,7,9,0,'ToolOutput','{"type":"ToolOutput","name":"find","output":"its with and","callId":"d0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"You trace lost luggage."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',1,0,5,NULL,NULL,'Text','{"type":"Text","text":"Where is my bag?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',2,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,1,NULL,'run',3,0,11,2,0,'ToolOutput','{"type":"ToolOutput","name":"find","output":"its with and a reach and with late","callId":"c0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',4,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c1"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',5,0,11,4,0,'ToolOutput','{"type":"ToolOutput","name":"find","output":"left its with a will and before with","callId":"c1"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',6,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c2"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',7,0,12,6,0,'ToolOutput','{"type":"ToolOutput","name":"find","output":"on still bag bag its noon before late","callId":"c2"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',8,0,3,NULL,NULL,'Text','{"type":"Text","text":"In Lisbon."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',9,0,3,NULL,NULL,'Text','{"type":"Text","text":"Refund it."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',10,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"refund"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',10,1,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":1},"callId":"ask"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',10,2,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":2},"callId":"late"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run',11,0,5,10,2,'ToolOutput','{"type":"ToolOutput","name":"find","output":"found","callId":"late"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(1,NULL,NULL,'run',9,0,2,NULL,NULL,'Text','{"type":"Text","text":"Sure?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(1,NULL,NULL,'run',10,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"aside"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(2,NULL,NULL,'run',8,0,4,NULL,NULL,'Text','{"type":"Text","text":"In Oslo."}',NULL,NULL);
INSERT INTO "store_parts" VALUES(2,NULL,NULL,'run',9,0,2,NULL,NULL,'Text','{"type":"Text","text":"Really?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run/helper~0994e239afd5731a',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"Where is my bag?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run/helper~0994e239afd5731a',1,0,14,NULL,NULL,'ToolCall','{"type":"ToolCall","name":"find","args":{"n":0},"callId":"c0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run/helper~0994e239afd5731a',2,0,7,1,0,'ToolOutput','{"type":"ToolOutput","name":"find","output":"its with and","callId":"c0"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753',0,0,5,NULL,NULL,'Text','{"type":"Text","text":"Where is my bag?"}',NULL,NULL);
INSERT INTO "store_parts" VALUES(0,NULL,NULL,'streaming',0,0,4,NULL,NULL,'Text','{"type":"Text","text":"Is it raining?"}',NULL,NULL);
CREATE TABLE store_prompts (
	conversation_id TEXT NOT NULL,
	digest TEXT NOT NULL,
	body TEXT NOT NULL,
	CONSTRAINT store_prompts_pkey PRIMARY KEY (conversation_id, digest),
	CONSTRAINT store_prompts_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_prompts" VALUES('run','RrGIQWfE7dMIvPDA','[4]');
INSERT INTO "store_prompts" VALUES('run','ew2J8y8OAw8acFOf','[{"name":"recall","description":"Read an earlier tool output that was hidden or shortened to save space, one page at a time.","input_schema":{"type":"object","properties":{"ref":{"type":"string","description":"The ref in the marker, such as m12p0."},"offset":{"type":"integer","description":"The character to start from. Default 0."}},"required":["ref"]}}]');
INSERT INTO "store_prompts" VALUES('run','vdBPZqTjGU3oe11O','[{"role":"system","content":[{"type":"Text","text":"its with and a reach and with late will your still reach a with hotel a still on its still late noon tag before will left and hotel still on"}]}]');
CREATE TABLE store_search_rows (
        id INTEGER PRIMARY KEY, conversation_id TEXT, position INTEGER, part_index INTEGER,
        created_at INTEGER, newest_so_far INTEGER, UNIQUE (conversation_id, position, part_index)
    );
INSERT INTO "store_search_rows" VALUES(1,'odd/ü ',0,0,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(2,'odd/ü ',1,0,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(3,'odd/ü ',2,1,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(4,'odd/ü ',2,2,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(5,'odd/ü ',2,3,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(6,'odd/ü ',3,0,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(7,'odd/ü ',3,1,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(8,'odd/ü ',4,0,1798328658394852,1798328658394852);
INSERT INTO "store_search_rows" VALUES(9,'pruned',0,0,1798328658396500,1798328658396500);
INSERT INTO "store_search_rows" VALUES(10,'pruned',7,0,1798328658396500,1798328658396500);
INSERT INTO "store_search_rows" VALUES(11,'pruned',8,0,1798328658396500,1798328658396500);
INSERT INTO "store_search_rows" VALUES(12,'pruned',9,0,1798328658396500,1798328658396500);
INSERT INTO "store_search_rows" VALUES(13,'pruned',10,0,1798328658396500,1798328658396500);
INSERT INTO "store_search_rows" VALUES(14,'run',0,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(15,'run',1,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(16,'run',2,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(17,'run',3,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(18,'run',4,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(19,'run',5,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(20,'run',6,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(21,'run',7,0,1798328658274033,1798328658396500);
INSERT INTO "store_search_rows" VALUES(22,'run',8,0,1798328658325447,1798328658396500);
INSERT INTO "store_search_rows" VALUES(23,'run',9,0,1798328658331905,1798328658396500);
INSERT INTO "store_search_rows" VALUES(24,'run',10,0,1798328658331905,1798328658396500);
INSERT INTO "store_search_rows" VALUES(25,'run',10,1,1798328658331905,1798328658396500);
INSERT INTO "store_search_rows" VALUES(26,'run',10,2,1798328658331905,1798328658396500);
INSERT INTO "store_search_rows" VALUES(27,'run',11,0,1798328658331905,1798328658396500);
INSERT INTO "store_search_rows" VALUES(28,'run/helper~0994e239afd5731a',0,0,1798328658340390,1798328658396500);
INSERT INTO "store_search_rows" VALUES(29,'run/helper~0994e239afd5731a',1,0,1798328658340390,1798328658396500);
INSERT INTO "store_search_rows" VALUES(30,'run/helper~0994e239afd5731a',2,0,1798328658340390,1798328658396500);
INSERT INTO "store_search_rows" VALUES(31,'run/helper~0994e239afd5731a/helper''s helper~590b22e05620b753',0,0,1798328658342349,1798328658396500);
INSERT INTO "store_search_rows" VALUES(32,'streaming',0,0,1798518711943506,1798518711943506);
PRAGMA writable_schema=ON;
INSERT INTO sqlite_master(type,name,tbl_name,rootpage,sql)VALUES('table','store_search_words','store_search_words',0,'CREATE VIRTUAL TABLE store_search_words
        USING fts5(words, owner, tokenize = "unicode61 remove_diacritics 0 categories ''L* N* M* Co''")');
CREATE TABLE 'store_search_words_config'(k PRIMARY KEY, v) WITHOUT ROWID;
INSERT INTO "store_search_words_config" VALUES('version',4);
CREATE TABLE 'store_search_words_content'(id INTEGER PRIMARY KEY, c0, c1);
INSERT INTO "store_search_words_content" VALUES(1,'You trace lost luggage.','626F62');
INSERT INTO "store_search_words_content" VALUES(2,'Where is it? 🧳','626F62');
INSERT INTO "store_search_words_content" VALUES(3,'  tag LX-1 odd a�b� big 1.0e+30','626F62');
INSERT INTO "store_search_words_content" VALUES(4,' ','626F62');
INSERT INTO "store_search_words_content" VALUES(5,'  amount 12.5','626F62');
INSERT INTO "store_search_words_content" VALUES(6,'  city Lisbon km Infinity','626F62');
INSERT INTO "store_search_words_content" VALUES(7,'    type Text text blurred   type InlineData mimeType image/png data 7','626F62');
INSERT INTO "store_search_words_content" VALUES(8,'It is in Lisbon.','626F62');
INSERT INTO "store_search_words_content" VALUES(9,'Where is my bag?','');
INSERT INTO "store_search_words_content" VALUES(10,'In Lisbon.','');
INSERT INTO "store_search_words_content" VALUES(11,'Where is my bag?','');
INSERT INTO "store_search_words_content" VALUES(12,'  n 0','');
INSERT INTO "store_search_words_content" VALUES(13,'its with and','');
INSERT INTO "store_search_words_content" VALUES(14,'You trace lost luggage.','616E6E');
INSERT INTO "store_search_words_content" VALUES(15,'Where is my bag?','616E6E');
INSERT INTO "store_search_words_content" VALUES(16,'  n 0','616E6E');
INSERT INTO "store_search_words_content" VALUES(17,'its with and a reach and with late','616E6E');
INSERT INTO "store_search_words_content" VALUES(18,'  n 0','616E6E');
INSERT INTO "store_search_words_content" VALUES(19,'left its with a will and before with','616E6E');
INSERT INTO "store_search_words_content" VALUES(20,'  n 0','616E6E');
INSERT INTO "store_search_words_content" VALUES(21,'on still bag bag its noon before late','616E6E');
INSERT INTO "store_search_words_content" VALUES(22,'In Lisbon.','616E6E');
INSERT INTO "store_search_words_content" VALUES(23,'Refund it.','616E6E');
INSERT INTO "store_search_words_content" VALUES(24,'  n 0','616E6E');
INSERT INTO "store_search_words_content" VALUES(25,'  n 1','616E6E');
INSERT INTO "store_search_words_content" VALUES(26,'  n 2','616E6E');
INSERT INTO "store_search_words_content" VALUES(27,'found','616E6E');
INSERT INTO "store_search_words_content" VALUES(28,'Where is my bag?','616E6E');
INSERT INTO "store_search_words_content" VALUES(29,'  n 0','616E6E');
INSERT INTO "store_search_words_content" VALUES(30,'its with and','616E6E');
INSERT INTO "store_search_words_content" VALUES(31,'Where is my bag?','616E6E');
INSERT INTO "store_search_words_content" VALUES(32,'Is it raining?','');
CREATE TABLE 'store_search_words_data'(id INTEGER PRIMARY KEY, block BLOB);
INSERT INTO "store_search_words_data" VALUES(1,X'20781A');
INSERT INTO "store_search_words_data" VALUES(10,X'0000000002022000021001010101010000');
INSERT INTO "store_search_words_data" VALUES(137438953473,X'0000001D0330697320020202017420020301077261696E696E67200204040706');
INSERT INTO "store_search_words_data" VALUES(2199023255553,X'000002EB0230300C020304020302020302020304020305020302016503020A010131030404071602030201320502030101321A02030102333003020B01013505020401063631366536650E0601010201060101020106010102010601010201060101020106010102010601010201060101020106010102010601010201060101020106010102010601010201060101020106010102010601010201060101020106010102020532366636320106010102010601010201060101020106010102010601010201060101020106010102010601010201013707020C0101610302060E020502020502056D6F756E7405020202026E640D0204040404050202070B02040101620302070202616709020502020504020506040403070205030205020565666F72651302080202080202696703020802066C757272656407020501046369747906020201046461746107020B0105666F756E641B02020105696D61676507020902016E0802040202020C0202030666696E69747906020503086C696E65646174610702070201730202030602030102030202030402030D02030302030201740202040602020F02030301730D020204020202020302020609020201026B6D06020401046C617465110209040209020365667413020202056973626F6E0602030202050202030C020302036F73740102040D020402067567676167650102050D020502017803020301086D696D65747970650702080201790902040202040402040D020403020401016E0C020204020202020202020204020201020201020203020202036F6F6E15020701036F646403020502016E1502020103706E6707020A01057265616368110206030466756E6417020201057374696C6C15020301037461670302020203657874070403030204726163650102030D0203020379706507040206010577686572650202020702020202020402020D02020302020203696C6C130206030274680D020304040307020404070B02030103796F750102020D02020104F09FA7B30202050415060A06060706622F060C0A1106170D070B09090A0A0C0B0D180C12070C08130B0E060D121B080806080A090A08090C091908120B');
CREATE TABLE 'store_search_words_docsize'(id INTEGER PRIMARY KEY, sz BLOB);
INSERT INTO "store_search_words_docsize" VALUES(1,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(2,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(3,X'0A01');
INSERT INTO "store_search_words_docsize" VALUES(4,X'0001');
INSERT INTO "store_search_words_docsize" VALUES(5,X'0301');
INSERT INTO "store_search_words_docsize" VALUES(6,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(7,X'0B01');
INSERT INTO "store_search_words_docsize" VALUES(8,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(9,X'0400');
INSERT INTO "store_search_words_docsize" VALUES(10,X'0200');
INSERT INTO "store_search_words_docsize" VALUES(11,X'0400');
INSERT INTO "store_search_words_docsize" VALUES(12,X'0200');
INSERT INTO "store_search_words_docsize" VALUES(13,X'0300');
INSERT INTO "store_search_words_docsize" VALUES(14,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(15,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(16,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(17,X'0801');
INSERT INTO "store_search_words_docsize" VALUES(18,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(19,X'0801');
INSERT INTO "store_search_words_docsize" VALUES(20,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(21,X'0801');
INSERT INTO "store_search_words_docsize" VALUES(22,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(23,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(24,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(25,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(26,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(27,X'0101');
INSERT INTO "store_search_words_docsize" VALUES(28,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(29,X'0201');
INSERT INTO "store_search_words_docsize" VALUES(30,X'0301');
INSERT INTO "store_search_words_docsize" VALUES(31,X'0401');
INSERT INTO "store_search_words_docsize" VALUES(32,X'0300');
CREATE TABLE 'store_search_words_idx'(segid, term, pgno, PRIMARY KEY(segid, term)) WITHOUT ROWID;
INSERT INTO "store_search_words_idx" VALUES(1,X'',2);
INSERT INTO "store_search_words_idx" VALUES(16,X'',2);
CREATE TABLE store_spend (
	conversation_id TEXT NOT NULL,
	spent_at BIGINT NOT NULL,
	nonce BIGINT NOT NULL,
	owner TEXT,
	model TEXT,
	input_tokens BIGINT,
	output_tokens BIGINT,
	cache_read_tokens BIGINT,
	cache_write_tokens BIGINT,
	CONSTRAINT store_spend_pkey PRIMARY KEY (conversation_id, spent_at, nonce),
	CONSTRAINT store_spend_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
)
 WITHOUT ROWID

;
INSERT INTO "store_spend" VALUES('odd/ü ',1798328658394852,169232186500628,'bob',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('odd/ü ',1798328658394852,195759890366754,'bob','model-1',120,30,100,5);
INSERT INTO "store_spend" VALUES('odd/ü ',1798328658395680,117627340121486,'bob',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('pruned',1798328658396500,9576278604385,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('pruned',1798328658396500,32317554999880,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('pruned',1798328658396500,153565020407377,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('pruned',1798328658396500,186572918699431,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('pruned',1798328658396500,205076672599467,NULL,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('run',1798328658274033,189740837162673,'ann',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('run',1798328658274033,215739505738247,'ann',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('run',1798328658274033,263820286749590,'ann',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('run',1798328658303440,66026888612610,'ann','m',850,5,0,0);
INSERT INTO "store_spend" VALUES('run',1798328658306123,133375607373782,'ann',NULL,NULL,NULL,NULL,NULL);
INSERT INTO "store_spend" VALUES('run',1798328658325447,62255518996181,'ann','m',850,5,0,0);
INSERT INTO "store_spend" VALUES('run',1798328658331905,142786021881826,'ann',NULL,9,8,7,2);
INSERT INTO "store_spend" VALUES('run',1798328658335514,193603027963368,'ann','summarizer',5,4,3,2);
INSERT INTO "store_spend" VALUES('run/helper~0994e239afd5731a',1798328658340390,21832137770107,'ann',NULL,NULL,NULL,NULL,NULL);
CREATE TABLE store_state (
	conversation_id TEXT NOT NULL,
	namespace TEXT NOT NULL,
	"key" TEXT NOT NULL,
	body TEXT,
	data BLOB,
	CONSTRAINT store_state_pkey PRIMARY KEY (conversation_id, namespace, "key"),
	CONSTRAINT store_state_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_state" VALUES('empty','n','k','null',NULL);
INSERT INTO "store_state" VALUES('run','graph','bytes',NULL,X'00FF');
INSERT INTO "store_state" VALUES('run','graph','json','{"step":1}',NULL);
CREATE TABLE store_summaries (
	branch INTEGER NOT NULL,
	conversation_id TEXT NOT NULL,
	through INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	text TEXT NOT NULL,
	CONSTRAINT store_summaries_pkey PRIMARY KEY (conversation_id, branch, through),
	CONSTRAINT store_summaries_fkey FOREIGN KEY(conversation_id) REFERENCES store_conversations (id)
);
INSERT INTO "store_summaries" VALUES(0,'run',3,4,'It is found.');
INSERT INTO "store_summaries" VALUES(2,'run',8,3,'It was lost.');
CREATE TABLE store_tool_calls (
	branch INTEGER NOT NULL,
	marked_status TEXT,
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
	CONSTRAINT store_tool_calls_pkey PRIMARY KEY (conversation_id, branch, position, part_index),
	CONSTRAINT store_tool_calls_fkey FOREIGN KEY(conversation_id, branch, position, part_index) REFERENCES store_parts (conversation_id, branch, position, part_index)
);
INSERT INTO "store_tool_calls" VALUES(0,NULL,'odd/ü ',2,1,2,1798328658394852,1798328658394852,3,0,'call_1','find','ok','bob');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'odd/ü ',2,2,2,1798328658394852,1798328658394852,3,1,'call_2','photo','error','bob');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'odd/ü ',2,3,2,1798328658394852,NULL,NULL,NULL,'call_3','refund','pending','bob');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'pruned',9,0,9,1798328658396500,1798328658396500,10,0,'d0','find','ok',NULL);
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run',2,0,2,1798328658274033,1798328658274033,3,0,'c0','find','error','ann');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run',4,0,4,1798328658274033,1798328658274033,5,0,'c1','find','ok','ann');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run',6,0,6,1798328658274033,1798328658274033,7,0,'c2','find','ok','ann');
INSERT INTO "store_tool_calls" VALUES(0,'waiting','run',10,0,10,1798328658331905,NULL,NULL,NULL,'refund','find','waiting','ann');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run',10,1,10,1798328658331905,NULL,NULL,NULL,'ask','find','pending','ann');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run',10,2,10,1798328658331905,1798328658331905,11,0,'late','find','ok','ann');
INSERT INTO "store_tool_calls" VALUES(1,'waiting','run',10,0,10,1798328658306123,NULL,NULL,NULL,'aside','find','waiting','ann');
INSERT INTO "store_tool_calls" VALUES(0,NULL,'run/helper~0994e239afd5731a',1,0,1,1798328658340390,1798328658340390,2,0,'c0','find','ok','ann');
CREATE TABLE store_windows (
	conversation_id TEXT NOT NULL,
	branch INTEGER NOT NULL,
	position INTEGER NOT NULL,
	body TEXT NOT NULL,
	CONSTRAINT store_windows_pkey PRIMARY KEY (conversation_id, branch, position),
	CONSTRAINT store_windows_fkey FOREIGN KEY(conversation_id, branch, position) REFERENCES store_messages (conversation_id, branch, position)
)
 WITHOUT ROWID

;
INSERT INTO "store_windows" VALUES('run',0,8,'[[900,"anthropic",null,0.25,null,false,0.15,true,false,false],[1,900,true,null,1.0],8,850,850,[850,850,1.0,507],null,null,"vdBPZqTjGU3oe11O","ew2J8y8OAw8acFOf","RrGIQWfE7dMIvPDA","btWrTI6toyF90aKh",1,"YsZqel",850,0,false]');
INSERT INTO "store_windows" VALUES('run',2,8,'[[900,"anthropic",null,0.25,null,false,0.15,true,false,false],[1,900,true,null,1.0],8,850,850,[850,850,1.0,507],null,null,"vdBPZqTjGU3oe11O","ew2J8y8OAw8acFOf","RrGIQWfE7dMIvPDA","btWrTI6toyF90aKh",1,"YsZqel",850,0,false]');
CREATE INDEX store_conversations_by_time ON store_conversations (updated_at, id);
CREATE INDEX store_conversations_by_owner ON store_conversations (owner, updated_at, id) WHERE owner IS NOT NULL;
CREATE INDEX store_conversations_by_parent ON store_conversations (parent_id, child_name) WHERE parent_id IS NOT NULL;
CREATE UNIQUE INDEX store_messages_by_id ON store_messages (conversation_id, id, branch) WHERE id IS NOT NULL;
CREATE INDEX store_messages_turns ON store_messages (conversation_id, branch, turn_position) WHERE turn_position = position;
CREATE INDEX store_messages_pinned ON store_messages (conversation_id, branch, pinned, position) WHERE pinned;
CREATE INDEX store_messages_set_aside ON store_messages (conversation_id, position, nonce) WHERE branch + 0 <> 0;
CREATE INDEX store_tool_calls_by_id ON store_tool_calls (call_id, conversation_id, position, part_index) WHERE branch = 0;
CREATE INDEX store_tool_calls_by_name ON store_tool_calls (name, called_at) WHERE branch = 0;
CREATE INDEX store_tool_calls_by_time ON store_tool_calls (called_at) WHERE branch = 0;
CREATE INDEX store_tool_calls_by_owner ON store_tool_calls (owner, called_at) WHERE branch = 0 AND owner IS NOT NULL;
CREATE INDEX store_tool_calls_by_status ON store_tool_calls (status, called_at) WHERE branch = 0 AND status <> 'ok';
CREATE INDEX store_tool_calls_by_owner_status ON store_tool_calls (owner, status, called_at) WHERE branch = 0 AND status <> 'ok' AND owner IS NOT NULL;
CREATE INDEX store_tool_calls_open_by_call_id ON store_tool_calls (conversation_id, branch, call_id, reply_position DESC, position, part_index) WHERE branch = 0 AND output_position IS NULL;
CREATE INDEX store_tool_calls_open_by_name ON store_tool_calls (conversation_id, branch, name, reply_position DESC, position, part_index) WHERE branch = 0 AND output_position IS NULL;
CREATE INDEX store_branches_by_parent ON store_branches (conversation_id, parent_position, parent_nonce, sibling_number);
CREATE INDEX store_spend_by_time ON store_spend (spent_at);
CREATE INDEX store_spend_by_owner ON store_spend (owner, spent_at) WHERE owner IS NOT NULL;
CREATE TRIGGER store_search_insert AFTER INSERT ON store_parts
    WHEN new.branch = 0 AND new.type IN ('Text', 'ToolCall', 'ToolOutput') BEGIN
        INSERT INTO store_search_rows
        SELECT NULL, conversation_id, position, new.part_index, created_at,
            max(created_at, coalesce((SELECT newest_so_far FROM store_search_rows ORDER BY id DESC LIMIT 1), 0))
        FROM store_messages WHERE conversation_id = new.conversation_id AND branch = 0 AND position = new.position;
        INSERT INTO store_search_words (rowid, words, owner)
    SELECT id, iif(instr(words, char(27)), replace(replace(replace(replace(replace(replace(replace(replace(replace(replace(words, '0m', '0m '), '1m', '1m '), '2m', '2m '), '3m', '3m '), '4m', '4m '), '5m', '5m '), '6m', '6m '), '7m', '7m '), '8m', '8m '), '9m', '9m '), words),
        (SELECT hex(owner) FROM store_conversations WHERE id = conversation_id)
    FROM (
        SELECT id, conversation_id, CASE WHEN json_valid(value) AND substr(ltrim(value), 1, 1) IN ('{', '[') THEN (
            SELECT group_concat(iif(typeof(node.key) = 'text', node.key, '') || ' ' || coalesce(node.atom, ''), ' ')
            FROM json_tree(found.value) AS node
        ) ELSE value END AS words
        FROM (
            SELECT id, conversation_id, json_extract(body, '$.' || CASE type WHEN 'Text' THEN 'text' WHEN 'ToolCall' THEN 'args' ELSE 'output' END) AS value
            FROM store_search_rows CROSS JOIN store_parts USING (conversation_id, position, part_index)
            WHERE branch = 0 AND conversation_id = new.conversation_id AND position = new.position AND part_index = new.part_index
        ) AS found
    )
;
    END;
CREATE TRIGGER store_search_delete AFTER DELETE ON store_parts
    WHEN old.branch = 0 AND old.type IN ('Text', 'ToolCall', 'ToolOutput') BEGIN
        DELETE FROM store_search_words
        WHERE rowid = (SELECT id FROM store_search_rows WHERE conversation_id = old.conversation_id AND position = old.position AND part_index = old.part_index);
        DELETE FROM store_search_rows WHERE conversation_id = old.conversation_id AND position = old.position AND part_index = old.part_index;
    END;
PRAGMA writable_schema=OFF;
COMMIT;
