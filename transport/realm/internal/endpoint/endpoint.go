// Package endpoint parses a realm URL and dials its WebSocket, for both the
// extension's driver and the one for stock tyo-mq servers.
package endpoint

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// DefaultPort is where a realm server listens unless told otherwise.
const DefaultPort = "17352"

const form = "realm[s]://[token@]host[:port][/realm][?role=…&key=…]"

var roles = []string{"producer", "consumer", "both", "manager", "admin"}

// An Endpoint is a realm URL merged with the connection's options. It holds
// secrets: print its String, never its fields.
type Endpoint struct {
	Host           string // host:port
	Realm          string // empty if the URL names none
	Role, Key      string // likewise
	Compat         bool   // compat=tyo
	Name           string // labels the connection
	Heartbeat      time.Duration
	ConnectTimeout time.Duration

	tls         *tls.Config // nil for realm://
	token       string
	credentials func(context.Context) (driver.Credentials, error)
}

// Parse reads a realm:// or realms:// URL. Its errors are
// messaging.ErrInvalid and repeat nothing that may be a secret.
func Parse(rawURL string, opts driver.Options) (*Endpoint, error) {
	e := &Endpoint{Name: opts.Name, Heartbeat: opts.Heartbeat, ConnectTimeout: opts.ConnectTimeout, credentials: opts.Credentials}
	scheme, rest, ok := strings.Cut(rawURL, "://")
	switch {
	case !ok || scheme != "realm" && scheme != "realms":
		return nil, invalid("write it as " + form)
	case scheme == "realms":
		e.tls = cmp.Or(opts.TLS.Clone(), new(tls.Config))
		e.tls.NextProtos = []string{"http/1.1"} // the handshake is an HTTP/1.1 upgrade
	case opts.TLS != nil:
		return nil, invalid("Config.TLS is set, but realm:// is not encrypted; use realms://")
	}
	if strings.ContainsFunc(rest, unicode.IsControl) {
		return nil, invalid("it holds a line break or another control character")
	}
	if strings.Contains(rest, "#") {
		return nil, invalid(`it holds a "#"; in a token or key, write that as %23`)
	}
	rest, query, _ := strings.Cut(rest, "?")
	authority, path, _ := strings.Cut(rest, "/")
	// Checked first, since what passes for the host is then part of a token.
	if firstName, _, _ := strings.Cut(query, "="); strings.Contains(path+firstName, "@") {
		return nil, invalid(`an "@" follows the host; in a token, write "/" as %2F and "?" as %3F`)
	}
	if at := strings.LastIndexByte(authority, '@'); at >= 0 {
		if err := e.setToken(authority[:at]); err != nil {
			return nil, err
		}
		authority = authority[at+1:]
	}
	if err := cmp.Or(e.setHost(authority), e.setRealm(path), e.setParameters(query)); err != nil {
		return nil, err
	}
	return e, nil
}

func invalid(why string) error { return fmt.Errorf("%w realm URL: %s", messaging.ErrInvalid, why) }

func (e *Endpoint) setToken(userinfo string) (err error) {
	userinfo = strings.TrimSuffix(strings.TrimPrefix(userinfo, ":"), ":")
	if strings.Contains(userinfo, ":") {
		return invalid(`a realm takes token@host, not user:password@host; in a token, write ":" as %3A`)
	}
	if e.token, err = url.PathUnescape(userinfo); err != nil {
		return invalid(`the token has a bad escape; write "%" as %25`)
	}
	return nil
}

func (e *Endpoint) setHost(authority string) error {
	if strings.Contains(authority, ",") {
		return invalid("a realm server is one node, so give one host")
	}
	u, err := url.Parse("//" + authority)
	if err != nil {
		return invalid("the host or port is malformed; write it as " + form)
	}
	host := cmp.Or(u.Hostname(), "localhost")
	if strings.Contains(host, ":") {
		if _, err := netip.ParseAddr(host); err != nil || authority[0] != '[' {
			return invalid("write an IPv6 address in brackets, as in realm://[::1]:" + DefaultPort)
		}
	}
	port, err := strconv.ParseUint(cmp.Or(u.Port(), DefaultPort), 10, 16)
	if err != nil || port == 0 {
		return invalid("the port must be from 1 to 65535")
	}
	e.Host = net.JoinHostPort(host, strconv.FormatUint(port, 10))
	return nil
}

func (e *Endpoint) setRealm(path string) (err error) {
	path = strings.Trim(path, "/")
	switch {
	case strings.ContainsAny(path, "&="):
		return invalid(`parameters must follow a "?"`)
	case strings.Contains(path, "/"):
		return invalid(`the path is one realm's name; in a name, write "/" as %2F`)
	}
	if e.Realm, err = url.PathUnescape(path); err != nil {
		return invalid(`the realm has a bad escape; write "%" as %25`)
	}
	if len(e.Realm) > messaging.MaxNameSize || !utf8.ValidString(e.Realm) || strings.ContainsFunc(e.Realm, unicode.IsControl) {
		return invalid(fmt.Sprintf("a realm's name is text of at most %d bytes", messaging.MaxNameSize))
	}
	return nil
}

func (e *Endpoint) setParameters(query string) error {
	seen := make(map[string]bool)
	for pair := range strings.SplitSeq(query, "&") {
		if pair == "" {
			continue
		}
		name, escaped, _ := strings.Cut(pair, "=")
		// Not QueryUnescape: a "+" is far more often base64 than a space.
		value, err := url.PathUnescape(escaped)
		if err != nil {
			return invalid(`a parameter has a bad escape; write "%" as %25`)
		}
		if seen[name] {
			return invalid("the parameter " + name + " is given twice")
		}
		switch name {
		case "role":
			if e.Role = strings.ToLower(value); value != "" && !slices.Contains(roles, e.Role) {
				return invalid("role must be one of " + strings.Join(roles, ", "))
			}
		case "key":
			e.Key = value
		case "compat":
			if e.Compat = strings.EqualFold(value, "tyo"); !e.Compat {
				return invalid("the only value of compat is tyo")
			}
		case "heartbeat":
			e.Heartbeat, err = duration(name, value, time.Second, "seconds")
		case "connection_timeout":
			e.ConnectTimeout, err = duration(name, value, time.Millisecond, "milliseconds")
		default:
			const known = "; the parameters are role, key, heartbeat, connection_timeout and compat"
			if seen["key"] || !strings.Contains(pair, "=") || strings.Contains(query, "@") { // the name may be part of a secret
				return invalid("unknown parameter" + known + `; in a token or key, write "?" as %3F and "&" as %26`)
			}
			return invalid(fmt.Sprintf("unknown parameter %q%s", name, known))
		}
		if err != nil {
			return err
		}
		seen[name] = true
	}
	return nil
}

func duration(name, value string, unit time.Duration, units string) (time.Duration, error) {
	n, err := strconv.ParseUint(value, 10, 31)
	if err != nil {
		return 0, invalid(name + " must be a whole number of " + units + ", or 0 for the default")
	}
	return time.Duration(n) * unit, nil
}

// String is the URL without its token and parameters.
func (e *Endpoint) String() string {
	u := url.URL{Scheme: "realm", Host: e.Host}
	if e.tls != nil {
		u.Scheme = "realms"
	}
	if e.Realm != "" {
		return u.String() + "/" + url.PathEscape(e.Realm)
	}
	return u.String()
}

// Token returns the token for one attempt to connect: that of
// Options.Credentials if it is set, else the URL's, which may be empty.
func (e *Endpoint) Token(ctx context.Context) (string, error) {
	if e.credentials == nil {
		return e.token, nil
	}
	c, err := e.credentials(ctx)
	if err != nil {
		return "", fmt.Errorf("get credentials: %w", err)
	}
	if c.Username != "" {
		return "", fmt.Errorf("%w credentials: a realm takes a token; return it as the Password, with no Username", messaging.ErrInvalid)
	}
	return c.Password, nil
}
