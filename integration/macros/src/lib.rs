//! The `#[scenario]` attribute. Use it through `extip_lab`.

use proc_macro::{Delimiter, Group, TokenStream, TokenTree};

/// Like `#[test]`, but the body runs in a process and namespaces of its own.
#[proc_macro_attribute]
pub fn scenario(_arguments: TokenStream, function: TokenStream) -> TokenStream {
    let mut signature: Vec<TokenTree> = function.into_iter().collect();
    let body = signature.pop().expect("a function body");
    let name = signature
        .iter()
        .skip_while(|token| token.to_string() != "fn")
        .nth(1)
        .expect("#[scenario] belongs on a function");

    let mut arguments = code(&format!("module_path!(), \"{name}\", ||"));
    arguments.extend([body]);
    let mut call = code("::extip_lab::run_scenario");
    call.extend([TokenTree::from(Group::new(Delimiter::Parenthesis, arguments))]);

    let mut test = code("#[test]");
    test.extend(signature);
    test.extend([TokenTree::from(Group::new(Delimiter::Brace, call))]);
    test
}

fn code(text: &str) -> TokenStream {
    text.parse().expect("valid tokens")
}
