package rabbittest

import (
	"crypto/rand"
	"net/url"
	"strings"
	"testing"
)

// Version is the broker's version, such as "4.2.5".
func (n *Node) Version() (version string, err error) {
	err = n.Eval(&version, `list_to_binary(rabbit_misc:version())`)
	return version, err
}

// SetMemoryAlarm raises or clears a memory alarm by moving the watermark.
func (n *Node) SetMemoryAlarm(on bool) error {
	watermark := "0.6"
	if on {
		watermark = "{absolute, 1}"
	}
	return n.Eval(nil, `ok = vm_memory_monitor:set_vm_memory_high_watermark(`+watermark+`)`)
}

// AddUser adds a user with no rights; see [Vhost.Permit].
func (n *Node) AddUser(name, password string) error {
	return n.Eval(nil, `ok = rabbit_auth_backend_internal:add_user(%s, %s, <<"test">>)`, name, password)
}

// SetPassword changes a user's password. Open connections stay.
func (n *Node) SetPassword(name, password string) error {
	return n.Eval(nil, `ok = rabbit_auth_backend_internal:change_password(%s, %s, <<"test">>)`, name, password)
}

// Vhost is a virtual host, as one node sees it.
type Vhost struct {
	Node *Node
	Name string
}

// DefaultVhost is the vhost "/".
func (n *Node) DefaultVhost() Vhost { return Vhost{n, "/"} }

// AddVhost adds a vhost in which guest may do anything.
func (n *Node) AddVhost(name string) (Vhost, error) {
	v := Vhost{n, name}
	if err := n.Eval(nil, `ok = rabbit_vhost:add(%s, <<"test">>)`, name); err != nil {
		return v, err
	}
	return v, v.Permit("guest", ".*", ".*", ".*")
}

// Vhost gives a test an empty vhost of its own, which lasts as long as the node.
func (n *Node) Vhost(tb testing.TB) Vhost {
	tb.Helper()
	v, err := n.AddVhost("test-" + strings.ToLower(rand.Text()[:12]))
	if err != nil {
		tb.Fatal(err)
	}
	return v
}

// URL logs in to the vhost as guest, at the node or else at addrs, such as a
// proxy's. It has no query.
func (v Vhost) URL(addrs ...string) string { return v.URLAs("guest", "guest", addrs...) }

// URLAs is URL for another user.
func (v Vhost) URLAs(user, password string, addrs ...string) string {
	if len(addrs) == 0 {
		addrs = []string{v.Node.Addr()}
	}
	return "amqp://" + url.UserPassword(user, password).String() + "@" + strings.Join(addrs, ",") + "/" + url.PathEscape(v.Name)
}

// Permit sets a user's rights: regular expressions over names, with "" for none.
func (v Vhost) Permit(user, configure, write, read string) error {
	return v.Node.Eval(nil, `ok = rabbit_auth_backend_internal:set_permissions(%s, %s, %s, %s, %s, <<"test">>)`,
		user, v.Name, configure, write, read)
}

// Delete removes the vhost and all in it.
func (v Vhost) Delete() error {
	return v.Node.Eval(nil, `ok = rabbit_vhost:delete(%s, <<"test">>)`, v.Name)
}

// Connection is a client's connection.
type Connection struct {
	Name     string // the connection_name that the client gave
	User     string
	Node     string
	Channels int
}

// Connections lists the vhost's connections on all running nodes.
func (v Vhost) Connections() (connections []Connection, err error) {
	err = v.Node.Eval(&connections, `[
		#{name => case rabbit_misc:table_lookup(Properties, <<"connection_name">>) of {_, Name} -> Name; _ -> <<>> end,
			user => User, node => Node, channels => Channels}
		|| Node <- [node() | nodes()],
		Pids <- [rpc:call(Node, rabbit_networking, local_connections, [])], is_list(Pids), Pid <- Pids,
		[{vhost, Vhost}, {user, User}, {channels, Channels}, {client_properties, Properties}]
			<- [catch rabbit_reader:info(Pid, [vhost, user, channels, client_properties])],
		Vhost =:= %s]`, v.Name)
	return connections, err
}

// Queue is a queue's present state.
type Queue struct {
	Name      string
	Quorum    bool
	Leader    string // a node's name
	Ready     int
	Unacked   int
	Consumers int // not those on a node that is down
}

// Queues lists the vhost's queues. It asks each one, since the figures that
// rabbitmqctl shows for a quorum queue lag by seconds, and fails if one has no
// leader. It leaves out a classic queue whose node is down.
func (v Vhost) Queues() (queues []Queue, err error) {
	err = v.Node.Eval(&queues, `[begin
		{resource, _, _, Name} = amqqueue:get_name(Q),
		case amqqueue:get_pid(Q) of
			{_, _} = Server ->
				{ok, {_, Counts}, {_, Leader}} = ra:leader_query(Server, {rabbit_fifo, overview, []}),
				#{num_ready_messages := Ready, num_checked_out := Unacked} = Counts,
				{ok, {_, Consumers}, _} = ra:leader_query(Server, {rabbit_fifo, query_consumer_count, []}),
				#{name => Name, quorum => true, leader => Leader, ready => Ready, unacked => Unacked, consumers => Consumers};
			Pid ->
				[{_, Ready}, {_, Unacked}, {_, Consumers}] = rabbit_amqqueue:info(Q, [messages_ready, messages_unacknowledged, consumers]),
				#{name => Name, leader => node(Pid), ready => Ready, unacked => Unacked, consumers => Consumers}
		end
	end || Q <- rabbit_amqqueue:list(%s), Home <- [amqqueue:get_pid(Q)],
		is_tuple(Home) orelse lists:member(node(Home), [node() | nodes()])]`, v.Name)
	return queues, err
}
